"""Writing outputs. In a store they are validated, locked, filled in STORE/work, and then swapped into the group."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import xarray as xr

from largerecon.engine.store import files, publishing, work
from largerecon.engine.store.datasets import build_indexed_coordinates
from largerecon.engine.store.meshes import Array, DiskArray
from largerecon.engine.store.metadata import Group, get_store_swap, is_metadata_lost
from largerecon.engine.store.reading import open_run
from largerecon.engine.store.results import OutputSpec
from largerecon.engine.store.workspace import DiskWorkspace, RootRunner, Workspace, run_here
from largerecon.errors import InputError, resolve_path

# It may return attributes that are known only once the meshes are, as JSON values.
# Those of one variable are a dict under its name.
Fill = Callable[[Workspace, dict[str, Array]], dict[str, Any] | None]
_NO_RESULT = Group({"complete": False}, {})


@dataclass(frozen=True)
class Output(OutputSpec):
    """An output that can be computed, in memory or in a store."""

    def in_memory(self, fill: Fill) -> xr.Dataset:
        workspace = Workspace()
        meshes = self.allocate_meshes(workspace)
        attrs = (fill(workspace, meshes) or {}) | self.attrs
        variables = {
            name: (spec.dimensions, meshes[name], spec.attrs | attrs.pop(name, {}))
            for name, spec in self.arrays.items()
        }
        return xr.Dataset(variables, build_indexed_coordinates(self.grid, tuple(self.coordinates)), attrs)

    def in_store(
        self, store: str | os.PathLike, fill: Fill, overwrite: bool, run_on_root: RootRunner = run_here
    ) -> xr.Dataset:
        """Make, resume or just open the output. `fill` may be called again after a failure."""
        return StoreWriter(resolve_path(store), [self], overwrite, run_on_root).write([fill])


def _is_leftover(entry: Path) -> bool:
    """What a run leaves if it is killed before it has written any metadata."""
    return any(map(entry.match, (files.LOCK, ".filelock-*", "*zarr.*.partial")))


@dataclass(frozen=True)
class StoreWriter:
    """Writes `outputs` to the store at `path` under one lock. Each output after the first adds a variable.

    overwrite: replace a result of other inputs, and recompute one of the same inputs.
    run_on_root: runs an action on one of the job's processes.
    keep_intact: even with `overwrite`, keep a result of the same inputs that passes its checksums. A batch of stores
        resumes in this way.
    """

    path: Path
    outputs: Sequence[OutputSpec]
    overwrite: bool
    run_on_root: RootRunner = run_here
    keep_intact: bool = False

    def write(self, fills: Sequence[Fill]) -> xr.Dataset:
        """Make, resume or just open the store. A fill is also given the meshes of earlier outputs not yet in it."""
        # Checked before the lock too, so that an unrelated directory is not modified and a read-only store opens.
        if self.run_on_root(self._is_up_to_date):
            return open_run(self.path)
        with ExitStack() as stack:
            self.run_on_root(partial(self._acquire_lock, stack))
            for retry_count in range(len(self.outputs), -1, -1):
                if self._try_write(fills, may_retry=retry_count > 0):
                    break
            run = open_run(self.path)
            self.run_on_root(lambda: None)  # every process has opened the store before another job can replace it
        return run

    def count_finished(self, verify_chunks: bool = True) -> int:
        """How many of the outputs the store has already. Raises if the next would replace what it must not.

        verify_chunks: also raise for a finished output that is damaged. With `overwrite`, it counts as unfinished.
        """
        group = self._read_previous()
        for index, output in enumerate(self.outputs):
            if not self._is_finished(index, group):
                self._check_replaceable(output, group)
                publishing.check_names_free(self.path, group, self.outputs[index:])
                return index
            output.check_attrs(group.attrs)
            if verify_chunks and not self.overwrite:
                publishing.verify_output(self.path, group, output)
        return len(self.outputs)

    def _is_up_to_date(self) -> bool:
        swap = get_store_swap(self.path)
        return not swap.journal.exists() and self.count_finished() == len(self.outputs) and not swap.staging.exists()

    def _acquire_lock(self, stack: ExitStack) -> None:
        if not self.path.exists():
            stack.callback(files.remove_if_empty, self.path)
        stack.enter_context(files.hold_lock(self.path))

    def _read_previous(self) -> Group:
        path, first = self.path, self.outputs[0]
        if not first.adds:
            is_empty = not path.exists() or (path.is_dir() and all(map(_is_leftover, path.iterdir())))
            if is_empty or (is_metadata_lost(path) and (self.overwrite or work.list_jobs(path))):
                return _NO_RESULT
        group = Group.read(path)
        if not (group.is_store or first.adds):
            raise InputError(f"{path} is not a largerecon store")
        kind = group.attrs.get("kind", first.kind)
        if kind != first.kind:
            raise InputError(
                f"{path} is a store of kind {kind!r}, which a store of kind {first.kind!r} never replaces: "
                "choose another path"
            )
        if first.adds:
            group.check_complete(path)
        return group

    def _is_finished(self, index: int, group: Group) -> bool:
        output = self.outputs[index]
        if not (output.matches(group.attrs) and output.is_present(group)):
            return False
        if not self.overwrite:
            return True
        # An overwrite that was interrupted in a later output has already published this one.
        has_begun = [self._find_job(later, group).is_resumed for later in self.outputs[index:]]
        is_resumed = not has_begun[0] and (self.keep_intact or any(has_begun))
        return is_resumed and publishing.is_intact(self.path, group, output)

    def _check_replaceable(self, output: OutputSpec, group: Group) -> None:
        if group.is_complete:
            files.check_not_input(self.path, output.inputs)
            publishing.check_variables_kept(self.path, group, output)
        if self.overwrite:
            return
        remedy = "choose another path, or replace it with overwrite=True (--overwrite)"
        if output.adds:
            has_result = output.is_present(group)
            if set(work.list_jobs(self.path, output.prefix)) - {self._find_job(output, group).path}:
                raise InputError(f"{self.path} holds unfinished work with other model or input: finish it, {remedy}")
        else:
            has_result = group.is_complete or ("fingerprint" in group.attrs and not output.matches(group.attrs))
        if has_result:
            changed = [key for key, value in output.attrs.items() if group.attrs.get(key) != value]
            differences = ", ".join(changed[:4]) or "input"
            raise InputError(f"{self.path} already holds a result with other {differences}: {remedy}")

    def _find_job(self, output: OutputSpec, group: Group) -> work.JobDirectory:
        first = self.outputs[0]
        base_digest = group.attrs.get("fingerprint") if first.adds else first.digest
        return work.find_job(self.path, output.prefix, output.compute_version(base_digest))

    def _try_write(self, fills: Sequence[Fill], may_retry: bool) -> bool:
        """Returns False if unfinished work proved damaged. The next attempt then recomputes it."""
        has_result, jobs = self.run_on_root(self._prepare_jobs)
        # A finished result is replaced only when all of the new one is whole. Otherwise each output appears in turn.
        batches = [list(jobs)] if has_result and jobs else [[index] for index in jobs]
        try:
            for batch in batches:
                meshes: dict[str, Array] = {}
                attrs = {
                    index: _fill_output(self.outputs[index], fills[index], jobs[index], meshes, self.run_on_root)
                    for index in batch
                }
                self.run_on_root(partial(self._publish_jobs, jobs, attrs))
        except InputError:
            if may_retry and self.run_on_root(lambda: any(job.is_damaged for job in jobs.values())):
                return False
            self.run_on_root(partial(self._discard_jobs, jobs))
            raise
        return True

    def _prepare_jobs(self) -> tuple[bool, dict[int, work.JobDirectory]]:
        """Prepare the store, in an order that a kill at any point leaves resumable.

        Returns whether it holds a finished result, and the job of each output to write, by the output's index.
        """
        is_recovered = bool(get_store_swap(self.path).complete())  # the killed job may have been this one
        # Unless a swap was pending, `_is_up_to_date` has verified the chunks.
        start = replace(self, keep_intact=self.keep_intact or is_recovered).count_finished(verify_chunks=is_recovered)
        group, pending = self._read_previous(), dict(list(enumerate(self.outputs))[start:])
        work.delete_jobs(self.path)
        if not pending:
            return True, {}
        earlier_jobs = work.list_jobs(self.path, pending[start].prefix)
        self._check_disk_space(list(pending.values()), group, earlier_jobs)
        if not group.is_complete:
            publishing.mark_unfinished(self.path, pending[start])
        found = [self._find_job(output, group) for output in pending.values()]
        work.delete_jobs(self.path, set(earlier_jobs) - {job.path for job in found if not job.is_damaged})
        jobs = {index: self._find_job(output, group) for index, output in pending.items()}
        for job in jobs.values():
            job.path.mkdir(parents=True, exist_ok=True)
        return group.is_complete, jobs

    def _check_disk_space(self, outputs: list[OutputSpec], group: Group, earlier_jobs: list[Path]) -> None:
        """The disk space of `earlier_jobs` is either used again or freed. That of a finished result is not."""
        stored_bytes = accumulate(sum(spec.nbytes for spec in output.arrays.values()) for output in outputs)
        peak_bytes = max(nbytes + output.scratch for nbytes, output in zip(stored_bytes, outputs, strict=True))
        replacing = group.is_complete and bool(publishing.list_replaced(group, outputs))
        required_bytes = peak_bytes - files.count_bytes(earlier_jobs)
        files.check_disk_space(self.path, required_bytes, files.get_free_disk(self.path), replacing)

    def _publish_jobs(self, jobs: dict[int, work.JobDirectory], attrs: dict[int, dict[str, Any]]) -> None:
        """Publish the outputs whose indices are in `attrs`."""
        results = [(self.outputs[index], jobs[index], attrs[index]) for index in attrs]
        later_jobs = {job.path for index, job in jobs.items() if index > max(attrs)}
        obsolete_jobs = sorted(set(work.list_jobs(self.path, results[0][0].prefix)) - later_jobs)
        publishing.publish(self.path, results, obsolete_jobs)
        work.delete_jobs(self.path)

    def _discard_jobs(self, jobs: dict[int, work.JobDirectory]) -> None:
        """Bad input leaves the store as it was. An earlier attempt's work stays."""
        work.delete_jobs(self.path, [job.path for job in jobs.values() if not job.is_resumed])
        group = self._read_previous()
        if not group.is_complete and not work.list_jobs(self.path):
            publishing.delete_unfinished(self.path, group, self.outputs[0])


def _fill_output(
    output: OutputSpec, fill: Fill, job: work.JobDirectory, meshes: dict[str, Array], run_on_root: RootRunner
) -> dict[str, Any]:
    """Compute the output's arrays in its job's directory, and add them to `meshes`. Returns the fill's attributes."""
    workspace = DiskWorkspace(job.path, run_on_root)
    arrays = output.allocate_meshes(workspace)
    meshes.update(arrays)
    if job.is_resumed:
        run_on_root(workspace.verify_tables)
    attrs = workspace.run_step("all", lambda: fill(workspace, meshes)) or {}
    output.check_attrs(attrs)
    if job.is_resumed:  # scratch chunks are verified as they are read, but nothing has read these
        for array in arrays.values():
            assert isinstance(array, DiskArray)
            run_on_root(array.verify_chunks)
    run_on_root(lambda: workspace.delete_scratch(keep=arrays))
    return attrs
