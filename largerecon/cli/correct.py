"""Add the CNN's corrected field, delta_lin, to a store."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from largerecon.cli import options
from largerecon.errors import InputError, resolve_path

if TYPE_CHECKING:
    from largerecon.engine import Engine, Plan


def add_correction_arguments(parser: ArgumentParser, required: bool) -> None:
    group = parser.add_argument_group("the correction")
    group.add_argument("--model", required=required, help="halos, halos-mass, galaxies, or a model file")
    group.add_argument("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    group.add_argument("--patches", action="store_true", help="average 50³ patches, as the paper does")
    options.add_allow_mismatch(parser)
    parser.add_argument("--dry-run", action="store_true", help="print the memory, disk and tasks needed, and stop")
    options.add_overwrite(parser)


def get_keywords(args: Namespace) -> dict[str, Any]:
    return options.get_given_options(args, "model", "device", "patches", "allow_mismatch")


def report_plan(args: Namespace, plan: "Plan", engine: "Engine") -> None:
    """The dry run: print the plan, and refuse a job that cannot fit."""
    path = resolve_path(args.store)
    options.print_on_root(args, plan)
    engine.run_on_root(lambda: plan.check(path))
    engine.run_on_root(lambda: plan.check_disk(path))


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("store", help="a store that reconstruct wrote; the same command resumes it")
    add_correction_arguments(parser, required=True)
    options.add_engine(parser)


def run(args: Namespace) -> None:
    engine_keywords = options.get_engine_keywords(args)

    from largerecon.engine.store import open_run
    from largerecon.jobs.correct import CorrectionOptions, correct, open_correction

    dataset = open_run(args.store)
    if resolve_path(args.store).is_file():
        raise InputError(f"{args.store} is a NetCDF file, which cannot gain delta_lin: save the run with to_zarr")
    if args.dry_run:
        with open_correction(dataset, CorrectionOptions(**get_keywords(args)), **engine_keywords) as correction:
            report_plan(args, correction.plan(), correction.engine)
    else:
        correct(dataset, overwrite=args.overwrite, **engine_keywords, **get_keywords(args))
        options.print_on_root(args, f"wrote delta_lin to {args.store}")
