"""Options that say how to read a catalogue and its randoms."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import TYPE_CHECKING, Any

from largerecon.cli.options import parse_numbers

if TYPE_CHECKING:
    from largerecon.catalog import Catalog

_READING_OPTIONS = (
    *("boxsize", "origin", "redshift", "omega_m", "columns", "table", "subhalos"),
    *("unit", "velocity_unit", "mass_unit", "h", "preset", "zrange", "cosmology"),
)


def parse_column_names(text: str) -> dict[str, list[str] | None]:
    """`position=a,b,c,mass=m,weight=` as the keyword `columns`."""
    roles: dict[str, list[str]] = {}
    for word in text.split(","):
        if "=" in word:
            role, word = word.split("=", 1)
            roles[role.strip()] = names = []
        elif not roles:
            raise ArgumentTypeError("expected ROLE=NAME, as in position=px,py,pz,mass=M200c")
        if word.strip():
            names.append(word.strip())
    return {role: names or None for role, names in roles.items()}


def add_reading_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("reading the catalogue").add_argument
    add("--boxsize", type=parse_numbers, metavar="L[,L,L]", help="in Mpc/h, if the file does not say")
    add("--origin", type=parse_numbers, metavar="X[,Y,Z]", help="the box's lower corner")
    add("--redshift", type=float, help="if the file does not say")
    add("--omega-m", type=float, help="of the simulation, if the file does not say (default: Quijote's 0.3175)")
    add("--columns", type=parse_column_names, metavar="ROLE=NAME,...", help="such as position=px,py,pz,mass=M200c")
    add("--unit", help="of the file's positions: Mpc/h, kpc/h, Gpc/h, or box for fractions of the box")
    add("--velocity-unit", help="of its velocities or cz, such as m/s; Mpc/h or box for redshift-space shifts")
    add("--mass-unit", help="of its masses, such as '1e10 Msun/h'")
    add("--h", type=float, help="converts lengths and masses whose unit has no h")
    add("--table", help="the FITS extension, HDF5 group or Gadget particle type, if there are several")
    add("--subhalos", action="store_true", help="keep the rows that pid, upid or hostHalo marks as subhalos")
    add("--preset", help="a survey: desi-bgs, desi-lrg, desi-elg, desi-qso, boss, eboss or patchy")
    add("--zrange", type=parse_numbers, metavar="MIN,MAX", help="keep these redshifts (default: the preset's, or all)")
    add("--cosmology", help="for distances: desi (the default), the omega_m of a flat model, or a distance table")


def add_randoms_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("randoms and surveys").add_argument
    add(
        "--randoms",
        nargs="+",
        metavar="FILE",
        help="a survey's files; for a box, lattice or the number for each tracer",
    )
    add(
        "--randoms-columns", type=parse_column_names, metavar="ROLE=NAME,...", help="replaces --columns for the randoms"
    )


def get_reading_keywords(args: Namespace) -> dict[str, Any]:
    """The keywords of `read_catalog` that the user set. A command need not offer them all."""
    return {name: value for name in _READING_OPTIONS if (value := getattr(args, name, None)) is not None}


def read_catalog_argument(path: str | list[str], args: Namespace) -> "Catalog":
    from largerecon.catalog.reading import read_catalog

    return read_catalog(path, **get_reading_keywords(args))


def read_inputs(args: Namespace) -> tuple["Catalog", dict[str, Any]]:
    """The data, and the keywords of `reconstruct` that the options of `add_randoms_options` give."""
    from largerecon.catalog.reading import read_survey
    from largerecon.tables.presets import get_preset

    keywords: dict[str, Any] = dict(get_preset(args.preset).parameters)
    if args.randoms is None:
        return read_catalog_argument(args.catalog, args), keywords
    first, *others = args.randoms
    try:
        count = first if first == "lattice" else float(first)
    except ValueError:
        count = None
    if count is not None and not others:
        return read_catalog_argument(args.catalog, args), keywords | {"randoms": count}
    options = get_reading_keywords(args) | {"randoms_columns": args.randoms_columns}
    data, randoms, _ = read_survey(args.catalog, args.randoms, **options)
    return data, keywords | {"randoms": randoms}
