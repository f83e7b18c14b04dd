"""The `largerecon` command: a thin shell over the functions, with the same option names.

Each command is a module with `configure(parser)` and `run(args)`. They import nothing heavy until `run`.
"""

import argparse
import gc
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from largerecon import __version__
from largerecon.errors import InputError

COMMANDS = (
    "demo",
    "reconstruct",
    "correct",
    "shift",
    "bao",
    "power",
    "evaluate",
    "simulate",
    "populate",
    "cutsky",
    "pair",
    "train",
    "info",
)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def build_parser() -> Parser:
    parser = Parser(prog="largerecon", description="Recover the initial density field from halos and galaxies.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = import_module(f"largerecon.cli.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.configure(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    try:
        args.run(args)
    except (InputError, OSError) as error:
        message = f"largerecon: {' '.join(str(error).split())}"
        status = 2 if isinstance(error, InputError) else 1
        if mpi := sys.modules.get("largerecon.engine.mpi"):
            mpi.abort_ranks(message, status)
        print(message, file=sys.stderr)
        return status
    except KeyboardInterrupt:
        return 130
    return 0


def console() -> int:
    """`main` in a process of its own. Collecting garbage among the imports would be a quarter of a small job's time."""
    gc.set_threshold(100_000)
    status = main()
    gc.freeze()
    return status
