"""Moving filled arrays into a store's group, in place of those that largerecon wrote there and of nothing else."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import zarr

from largerecon.engine.store.checksums import report_damage
from largerecon.engine.store.datasets import CHANNEL_PREFIX
from largerecon.engine.store.files import remove_if_empty, remove_tree, replace_file
from largerecon.engine.store.meshes import DiskArray, is_raw
from largerecon.engine.store.metadata import ARRAY_VERSION_KEY, METADATA_FILE, Group, Metadata, get_store_swap
from largerecon.engine.store.results import OutputSpec
from largerecon.engine.store.swap import Move, check_array_names_free, list_array_entries, list_deletions, list_moves
from largerecon.engine.store.work import JobDirectory
from largerecon.errors import InputError
from largerecon.grid import AXES

CATALOG_COLUMNS = ("position", "weight", "velocity", "mass")
_VARIABLES = {"reconstruction": ("delta_g", "displacement", "delta_rec"), "field": ("deconvolved",)}
_SURVEY_VARIABLES = ("footprint", "mean_density")


def _is_ours(array: Metadata) -> bool:
    return ARRAY_VERSION_KEY in array.get("attributes", {})


def list_replaced(group: Group, outputs: Sequence[OutputSpec]) -> set[str]:
    """The names of the arrays that `outputs` replace. A user may keep other arrays and files beside them."""
    correction = {"delta_lin"} if "model_digest" in group.attrs else set()
    if outputs[0].adds:
        return correction
    variables = _VARIABLES.get(outputs[0].kind, (*CATALOG_COLUMNS, "linear", *group.attrs.get("extra", ())))
    optional = [name for name in group.arrays if name.startswith(CHANNEL_PREFIX) or name in _SURVEY_VARIABLES]
    names = {*variables, *(name for name in optional if _is_ours(group.members[name])), *AXES, "component"}
    if group.is_complete:
        return names & group.arrays | correction
    return names | {"delta_lin", *outputs[0].names}  # an interrupted job may not have listed its arrays


def check_variables_kept(store: Path, group: Group, output: OutputSpec) -> None:
    """A job that stops before delta_rec never replaces variables that it does not write, even with `overwrite`."""
    if output.kind != "reconstruction" or output.adds or "delta_rec" in output.variables:
        return
    if dropped := group.arrays & {*_VARIABLES[output.kind], "delta_lin"} - output.variables.keys():
        raise InputError(
            f"{store} holds {', '.join(sorted(dropped))}, which {', '.join(output.variables)} alone never replaces: "
            "choose another store"
        )


def check_names_free(store: Path, group: Group, outputs: Sequence[OutputSpec]) -> None:
    names = {name for output in outputs for name in output.names}
    check_array_names_free(store, names - list_replaced(group, outputs))


def verify_output(store: Path, group: Group, output: OutputSpec) -> bool:
    """Raise `InputError` for a missing or damaged chunk of the output. Returns whether every chunk has a checksum."""
    names = output.variables if output.adds else list_replaced(group, [output]) - {"delta_lin", "component"}
    has_checksums = True
    for name in sorted(names):
        try:
            array = zarr.open_array(store / name, mode="r", zarr_format=3)
        except (FileNotFoundError, ValueError):
            report_damage(store / name / METADATA_FILE, "is missing or damaged")
        mesh = DiskArray.from_zarr(array) if is_raw(array) else None  # a copy by xarray is compressed
        if mesh is not None:
            mesh.verify_chunks()
        has_checksums &= mesh is not None and mesh.checksum_bytes > 0
    return has_checksums


def is_intact(store: Path, group: Group, output: OutputSpec) -> bool:
    """Whether every chunk of the output in `store` has a checksum, and passes it."""
    try:
        return verify_output(store, group, output)
    except (OSError, ValueError):
        return False


def mark_unfinished(store: Path, output: OutputSpec) -> None:
    """Describe the output in a group that has no finished result, so that no reader takes it for one."""
    with replace_file(store / METADATA_FILE) as temporary_path:
        Group(output.build_attrs(complete=False), {}).write(temporary_path)


def delete_unfinished(store: Path, group: Group, output: OutputSpec) -> None:
    for name in list_replaced(group, [output]):
        for entry in list_array_entries(store / name):
            remove_tree(entry)
        remove_if_empty(store / name)
    (store / METADATA_FILE).unlink()


def _drop_keys(mapping: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    dropped = set(keys)
    return {key: value for key, value in mapping.items() if key not in dropped}


def publish(
    store: Path, results: Sequence[tuple[OutputSpec, JobDirectory, dict[str, Any]]], obsolete_jobs: list[Path]
) -> None:
    """Swap in the arrays of finished jobs, each with the attributes that its fill returned."""
    swap, previous, outputs = get_store_swap(store), Group.read(store), [output for output, _, _ in results]
    replaced, prefix = sorted(list_replaced(previous, outputs)), outputs[0].prefix
    # While arrays move, readers see the group without them.
    members = _drop_keys(previous.members, replaced) if prefix else {}
    interim = replace(previous, attrs=previous.attrs | {f"{prefix}complete": False}, members=members)
    kept_attrs = _drop_keys(previous.attrs, (key for key in previous.attrs if key.startswith(prefix)))
    final = Group(kept_attrs, dict(members), previous.consolidated or not prefix)

    moves: list[Move] = [(swap.staging / "interim.json", store / METADATA_FILE)]
    moves += list_deletions(store, replaced)
    for output, job, attrs in results:
        final.attrs.update(_drop_keys(attrs, output.names) | output.build_attrs(complete=True))
        final.members.update(output.write_metadata(job.path, job.version, attrs))
        moves += list_moves(job.path, store, output.names)
    moves += [(swap.staging / "final.json", store / METADATA_FILE)]
    moves += [(directory, None) for directory in obsolete_jobs]

    swap.staging.mkdir(exist_ok=True)
    interim.write(swap.staging / "interim.json")
    final.write(swap.staging / "final.json")
    swap.commit(moves, durable=previous.is_complete)
