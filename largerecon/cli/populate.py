"""Fill a halo catalogue with galaxies, by the Z07, Z07AB or ELG halo occupation model."""

from argparse import ArgumentParser, Namespace

from largerecon.cli import inputs, options
from largerecon.errors import InputError

_PARAMETERS = {
    "log_m_min": "log₁₀ of the mass at which half of the halos have a central (default: 13.03)",
    "sigma_log_m": "the width of that step (default: 0.38)",
    "log_m0": "log₁₀ of the minimum mass that has satellites (default: 13.27)",
    "log_m1": "log₁₀ of the satellites' mass scale (default: 14.08)",
    "alpha": "the satellites' power of mass (default: 0.76)",
    "a_bias": "assembly bias, from −1 to 1 (default: 0)",
    "eta_conc": "the satellites' concentration over the halo's (default: 1)",
    "eta_cent": "the centrals' velocity dispersion over the virial velocity (default: 0)",
    "eta_sat": "the satellites' velocity dispersion over the Jeans value (default: 1)",
}


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("halos", help="a simulation's store, or any catalogue of halos with masses")
    add("store", help="the Zarr store to write")
    add("--seed", type=int, required=True)
    add("--hod", type=str.lower, choices=("z07", "z07ab", "elg"), help="draw the parameters from this model's priors")
    add("--density", type=float, metavar="N", help="adjust the HOD to give N galaxies in each (Mpc/h)³")
    add(
        "--max-unresolved", type=float, metavar="FRACTION", help="of galaxies whose hosts are too light (default: 0.05)"
    )
    options.add_overwrite(parser)
    group = parser.add_argument_group("the HOD's parameters, instead of --hod")
    for name, description in _PARAMETERS.items():
        group.add_argument(f"--{name.replace('_', '-')}", type=float, metavar="X", help=description)
    inputs.add_reading_options(parser)


def run(args: Namespace) -> None:
    from largerecon.mocks import HOD, populate

    parameters = options.get_given_options(args, *_PARAMETERS)
    if args.hod and parameters:
        raise InputError(f"--hod draws every parameter: leave out either it or --{min(parameters).replace('_', '-')}")
    hod = args.hod or HOD(**parameters)
    keywords = options.get_given_options(args, "seed", "density", "max_unresolved", "store", "overwrite")
    galaxies = populate(inputs.read_catalog_argument(args.halos, args), hod, **keywords)
    print(f"{args.store} holds {galaxies}")
    print(", ".join(f"{name} {value:.4g}" for name, value in galaxies.attrs["hod"].items()))
