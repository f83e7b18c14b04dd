"""Train a model on catalogues with their true linear fields."""

import logging
from argparse import ArgumentParser, Namespace

from largerecon.cli import options
from largerecon.networks import ARCHITECTURES

_KEYWORDS = (
    "tracer",
    "density",
    "space",
    "bias",
    "smoothing_radius",
    "cellsize",
    "convention",
    "geometry",
    "los",
    "hod",
)


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("pairs", nargs="+", help="stores from simulate, populate or pair, .npz files, or directories")
    parser.add_argument("out", help="the model file to write; the same command resumes it")
    parser.add_argument("--tracer", choices=("halos", "halos-mass", "galaxies"), help="default: halos")
    ranges = parser.add_argument_group("ranges", "each takes VALUE, LOW,HIGH or LOW,TYPICAL,HIGH")
    ranges.add_argument("--density", type=options.parse_numbers, metavar="N", help="default: all tracers")
    ranges.add_argument("--smoothing-radius", type=options.parse_numbers, metavar="R", help="in Mpc/h (default: 10)")
    ranges.add_argument("--cellsize", type=options.parse_numbers, help="in Mpc/h (default: that of the pairs)")
    parser.add_argument("--geometry", choices=("box", "survey", "both"), help="default: box")
    parser.add_argument("--los", choices=("axis", "any"), help="of a box (default: axis)")
    parser.add_argument("--space", choices=("real", "redshift", "both"), help="default: redshift")
    parser.add_argument("--bias", type=float, help="default: fitted to each pair")
    parser.add_argument("--convention", type=str.lower, choices=("recsym", "reciso", "both"), help="default: recsym")
    parser.add_argument("--hod", type=lambda text: text.split(","), help="of z07ab (the default), z07 and elg")
    parser.add_argument("--network", choices=ARCHITECTURES, help="each with its own recipe (default: general)")
    parser.add_argument("--start", metavar="MODEL", help="begin from this model's weights")
    parser.add_argument("--steps", type=int, help="default: that of the network's recipe")
    parser.add_argument("--validations", type=int, help="times that r(k) is logged (default: 5)")
    parser.add_argument("--seed", type=int, help="default: 0")
    parser.add_argument("--device", help="cpu (the default), cuda or cuda:N")
    parser.add_argument("--threads", type=int, help="default: one for each core")
    parser.add_argument("--memory", help="such as 8GB; larger pairs are reconstructed on disk")
    options.add_overwrite(parser)


def run(args: Namespace) -> None:
    from largerecon.engine import Threads
    from largerecon.training.train import train

    logging.basicConfig(format="%(message)s")
    logging.getLogger("largerecon").setLevel(logging.INFO)
    keywords = options.get_given_options(
        args, *_KEYWORDS, "network", "start", "steps", "validations", "seed", "device", "memory", "overwrite"
    )
    print(train(args.pairs, args.out, engine=Threads(args.threads), **keywords))
