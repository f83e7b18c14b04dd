"""Options that several commands share."""

from argparse import ArgumentParser, Namespace
from typing import Any

from largerecon.errors import InputError, import_extra


def get_given_options(args: Namespace, *names: str) -> dict[str, Any]:
    """The options that the user set, so that the function's own defaults hold for the rest."""
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def parse_numbers(text: str) -> list[float]:
    """One number, or several with commas between them."""
    return [float(word) for word in text.split(",")]


def parse_direction(text: str) -> str | list[float]:
    return parse_numbers(text) if "," in text else text


def add_engine(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("engine and memory")
    group.add_argument("--memory", help="the peak memory of one process, such as 2GB (default: 80%% of its limit)")
    group.add_argument("--engine", choices=("dask", "threads", "mpi"), help="default: dask, in threads")
    group.add_argument("--scheduler", metavar="ADDRESS", help="run on the Dask cluster at this address")
    group.add_argument("--threads", type=int, help="default: one for each core")


def get_engine_keywords(args: Namespace) -> dict[str, Any]:
    """The `engine` and `memory` keywords."""
    from largerecon.engine import Threads

    choices = [args.engine == "mpi", args.scheduler is not None, args.threads is not None]
    if choices.count(True) > 1:
        raise InputError("choose one of --engine mpi, --scheduler and --threads")
    if args.engine == "mpi":
        import_extra("largerecon.engine.mpi", "mpi")  # from here on, an error on one rank ends them all
    chosen = (args.scheduler or args.engine) if args.threads is None else Threads(args.threads)
    return {"engine": chosen, "memory": args.memory}


def is_root_process(args: Namespace) -> bool:
    """Whether this process prints and writes files: under MPI, only the first rank does."""
    return args.engine != "mpi" or import_extra("largerecon.engine.mpi", "mpi").Ranks.is_root


def print_on_root(args: Namespace, text: object) -> None:
    if is_root_process(args):
        print(text, flush=True)


def add_allow_mismatch(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--allow-mismatch", action="store_true", help="run on inputs that contradict each other, and record that"
    )


def add_overwrite(parser: ArgumentParser) -> None:
    parser.add_argument("--overwrite", action="store_true", help="replace an existing result")
