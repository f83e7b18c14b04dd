"""Simulate halos, with the linear field that they grew from."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace

from largerecon.cli import options
from largerecon.errors import InputError

_COSMOLOGY = {"omega_m": 0.3175, "omega_b": 0.049, "h": 0.6711, "n_s": 0.9624, "sigma8": 0.834}
_SETTINGS = ("boxsize", "nparticles", "redshift", "spectrum", "nmesh", "steps", "min_particles", "density", "overwrite")


def parse_seeds(text: str) -> list[int]:
    """Seeds and inclusive ranges of them, as in 0-9,20."""
    seeds: list[int] = []
    for word in text.split(","):
        ends = word.split("-")
        if len(ends) > 2 or not all(end.strip().isdecimal() for end in ends) or int(ends[0]) > int(ends[-1]):
            raise ArgumentTypeError(f"expected seeds and ranges such as 0-9,20, not {text!r}")
        seeds += range(int(ends[0]), int(ends[-1]) + 1)
    return seeds


def parse_variation(text: str) -> tuple[str, list[float]]:
    """A parameter and its range, as in sigma8=0.7,0.9."""
    name, _, bounds = text.partition("=")
    try:
        return name.replace("-", "_"), options.parse_numbers(bounds)
    except ValueError:
        raise ArgumentTypeError(f"expected a name and a range such as sigma8=0.7,0.9, not {text!r}") from None


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("store", help="the Zarr store to write; with --seeds, a directory of them, which the same command resumes")
    add("--boxsize", type=float, required=True, metavar="L", help="in Mpc/h")
    add("--nparticles", type=int, required=True, metavar="N", help="a side; 160 in 250 Mpc/h reach a density of 1e-3")
    seeds = parser.add_mutually_exclusive_group(required=True)
    seeds.add_argument("--seed", type=int)
    seeds.add_argument("--seeds", type=parse_seeds, metavar="FIRST-LAST", help="run a suite, such as 0-19")
    add("--redshift", type=float, help="default: 0.5")
    add(
        "--vary",
        type=parse_variation,
        action="append",
        default=[],
        metavar="NAME=MIN,MAX",
        help="each seed draws the redshift or a cosmological parameter from this range; may be repeated",
    )
    add("--nmesh", type=int, help="of the linear field (default: the nearest to a cell of 3.90625 Mpc/h)")
    add("--steps", type=int, help="time steps (default: 10)")
    add("--min-particles", type=int, metavar="N", help="of the lightest halo kept (default: 10)")
    add("--density", type=float, metavar="N", help="keep the heaviest halos, down to N in each (Mpc/h)³")
    options.add_allow_mismatch(parser)
    options.add_overwrite(parser)
    group = parser.add_argument_group("cosmology", "A change to more than --sigma8 needs --spectrum or the extra camb.")
    for name, default in _COSMOLOGY.items():
        group.add_argument(f"--{name.replace('_', '-')}", type=float, metavar="X", help=f"default: {default}")
    group.add_argument("--spectrum", metavar="FILE", help="rows of k in h/Mpc and linear P in (Mpc/h)³ at z = 0")
    options.add_engine(parser)


def run(args: Namespace) -> None:
    from largerecon.cosmology import Cosmology
    from largerecon.mocks import simulate, simulate_suite

    keywords = options.get_engine_keywords(args) | options.get_given_options(args, *_SETTINGS, "allow_mismatch")
    keywords["cosmology"] = Cosmology(**options.get_given_options(args, *_COSMOLOGY))
    names = [name for name, _ in args.vary] + list(options.get_given_options(args, *_COSMOLOGY))
    if duplicates := {name for name in names if names.count(name) > 1}:
        raise InputError(f"{min(duplicates)} is given twice: give one value or one --vary range")
    keywords["vary"] = dict(args.vary)
    if args.seeds is None:
        options.print_on_root(args, f"{args.store} holds {simulate(args.store, seed=args.seed, **keywords).halos}")
    else:
        paths = simulate_suite(args.store, seeds=args.seeds, **keywords)
        options.print_on_root(
            args, f"{args.store} holds {len(paths)} simulations, from {paths[0].name} to {paths[-1].name}"
        )
