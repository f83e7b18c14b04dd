"""Reconstruct a catalogue into a Zarr store, and with --model correct it too."""

import glob
import os
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from largerecon.cli import correct, inputs, options
from largerecon.errors import InputError, resolve_path

if TYPE_CHECKING:
    from largerecon.catalog import Catalog

PARAMETERS = (
    "nmesh",
    "cellsize",
    "bias",
    "f",
    "los",
    "smoothing_radius",
    "niterations",
    "ran_min",
    "convention",
    "seed",
)


def add_selection_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("choosing the tracers")
    group.add_argument("--density", type=float, metavar="N", help="keep the heaviest, down to N in each (Mpc/h)³")
    group.add_argument("--weight", choices=("number", "mass"), help="default: the catalogue's own weights")
    group.add_argument("--to-redshift-space", action="store_true", help="shift the tracers along --los first")
    group.add_argument(
        "--los", type=options.parse_direction, help="x, y, z, X,Y,Z or local (default: z; local in a survey)"
    )


def select_tracers(catalog: "Catalog", args: Namespace) -> "Catalog":
    if args.density is not None or args.weight is not None:
        catalog = catalog.select(args.density, args.weight)
    return catalog.to_redshift_space(args.los or "z") if args.to_redshift_space else catalog


def add_reconstruction_options(parser: ArgumentParser) -> None:
    """The options of the reconstruction, its inputs and its engine."""
    group = parser.add_argument_group("standard reconstruction")
    group.add_argument("--nmesh", type=options.parse_numbers, metavar="N[,N,N]", help="nodes a side")
    group.add_argument("--cellsize", type=float, help="instead of --nmesh (default: 3.90625 Mpc/h; R/3 in a survey)")
    group.add_argument("--bias", type=float, help="the tracers' linear bias")
    group.add_argument(
        "--f", type=float, help="the growth rate (default: 0, unless the catalogue is in redshift space)"
    )
    group.add_argument("--smoothing-radius", type=float, metavar="R", help="in Mpc/h (default: 10)")
    group.add_argument("--niterations", type=int, help="default: until converged")
    group.add_argument("--convention", type=str.lower, choices=("recsym", "reciso"), help="default: recsym")
    group.add_argument(
        "--ran-min",
        type=float,
        help="mask a survey's cells with no more randoms (default: 0.01, or less for sparse randoms)",
    )
    group.add_argument("--seed", type=int, help="of uniform randoms (default: 0)")
    inputs.add_randoms_options(parser)
    add_selection_options(parser)
    inputs.add_reading_options(parser)
    options.add_engine(parser)


def read_job_arguments(args: Namespace) -> tuple["Catalog", dict[str, Any]]:
    """The catalogue, and the keywords of `reconstruct` other than its store."""
    engine_keywords = options.get_engine_keywords(args)

    from largerecon.catalog import Catalog

    if args.preset and not args.randoms:
        raise InputError("--preset is for a survey: give its --randoms")
    catalog, keywords = inputs.read_inputs(args)
    keywords |= options.get_given_options(args, *PARAMETERS)
    if "bias" not in keywords:
        raise InputError("give --bias (lr.fit_bias measures it), or a survey's --preset")
    if args.weight == "number" and isinstance(keywords.get("randoms"), Catalog):
        keywords["randoms"] = keywords["randoms"].select(weight="number")
    return select_tracers(catalog, args), keywords | engine_keywords


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("catalogs", nargs="+", metavar="catalog", help="a catalogue file or directory, or several")
    parser.add_argument("store", help="the Zarr store to write, or for several a directory; the same command resumes")
    parser.add_argument("--chunks", type=options.parse_numbers, metavar="N[,N,N]", help="of the store")
    add_reconstruction_options(parser)
    correct.add_correction_arguments(parser, required=False)


def _list_store_paths(catalogs: list[str], output: str) -> list[Path]:
    """Each catalogue's store is named after the part of its path that the others do not share."""
    directory = resolve_path(output)
    if len(catalogs) == 1:
        return [Path(output)]
    if directory.is_file() or (directory / "zarr.json").exists():
        raise InputError(f"{output} is not a directory for stores: the last argument is where they go")
    paths = [resolve_path(catalog) for catalog in catalogs]
    for path in paths:
        if not any(path.parent.glob(f"{glob.escape(path.name)}*")):
            raise InputError(f"{path} does not exist")
    root = os.path.commonpath([path.parent for path in paths])
    stores = [Path(output, "_".join(path.relative_to(root).parts)) for path in paths]
    stems = [store.with_suffix(".zarr") for store in stores]
    return stems if len(set(stems)) == len(set(stores)) else [Path(f"{store}.zarr") for store in stores]


def run(args: Namespace) -> None:
    for catalog, store in zip(args.catalogs, _list_store_paths(args.catalogs, args.store), strict=True):
        _reconstruct_catalog(Namespace(**vars(args) | {"catalog": catalog, "store": store}))


def _reconstruct_catalog(args: Namespace) -> None:
    from largerecon.jobs.workflow import open_workflow

    catalog, keywords = read_job_arguments(args)
    with open_workflow(catalog, args.store, chunks=args.chunks, **keywords, **correct.get_keywords(args)) as workflow:
        if args.dry_run:
            correct.report_plan(args, workflow.plan(), workflow.job.engine)
        else:
            workflow.run(args.overwrite, keep_intact=len(args.catalogs) > 1)
            options.print_on_root(args, f"wrote {args.store}")
