"""Reconstruct and correct a packaged test box and a small survey, and draw the results."""

from argparse import ArgumentParser, Namespace

from largerecon.cli import options


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "out", nargs="?", default="demo", help="the directory for the store and the figures (default: demo)"
    )
    options.add_overwrite(parser)


def run(args: Namespace) -> None:
    from largerecon.demo import run_demo

    print(run_demo(args.out, args.overwrite))
