"""Make a mock survey from a periodic box: FITS data and randoms, and the true linear field."""

from argparse import ArgumentParser, Namespace

from largerecon.cli import inputs, options

_SURVEY_READING_OPTIONS = ("preset", "zrange", "cosmology")
_OPTIONS = (
    *("seed", "linear", "ra", "dec", "holes", "hole_radius", "completeness", "footprint_seed", "nz", "density", "p0"),
    *("thinning", "space", "observer", "randoms_per_tracer", "name", "nmesh", "cellsize", "smoothing_radius"),
    "overwrite",
)


def configure(parser: ArgumentParser) -> None:
    add, numbers = parser.add_argument, options.parse_numbers
    add("box", help="a store from simulate or populate, or any periodic catalogue in real space with velocities")
    add("output_directory")
    add("--seed", type=int, required=True, help="of the observer, the thinning and the randoms")
    add("--linear", metavar="PATH", help="the box's linear field (default: that of its store)")
    add("--observer", type=numbers, metavar="X,Y,Z", help="a position in the box (default: drawn from the seed)")
    add("--space", choices=("redshift", "real"), help="default: redshift")

    add = parser.add_argument_group("the footprint").add_argument
    add("--randoms", nargs="+", metavar="FILE", help="copy the footprint, n(z) and weights from a survey's randoms")
    add("--randoms-columns", type=inputs.parse_column_names, metavar="ROLE=NAME,...", help="as --columns, for those")
    add("--ra", type=numbers, metavar="MIN,MAX", help="in degrees; write --ra=-30,30 to cross zero")
    add("--dec", type=numbers, metavar="MIN,MAX", help="in degrees")
    add("--holes", type=int, metavar="N", help="the number of circular holes (default: 0)")
    add("--hole-radius", type=float, metavar="DEGREES", help="default: 0.5")
    add("--completeness", type=numbers, metavar="MIN[,MAX]", help="the fraction of targets observed (default: 1)")
    add("--footprint-seed", type=int, help="of the holes and the completeness (default: 0)")

    add = parser.add_argument_group("the density and weights", "A DESI --preset gives their defaults.").add_argument
    add("--nz", metavar="FILE", help="rows of z and the density in (h/Mpc)³, or the name of a DESI preset")
    add("--density", type=float, metavar="N", help="the maximum of n(z); without --nz, a constant density")
    add("--thinning", choices=("random", "mass"), help="mass keeps the heaviest at each redshift (default: random)")
    add("--p0", type=float, help="of the FKP weights, in (Mpc/h)³ (default: 10000)")
    add("--randoms-per-tracer", type=float, metavar="N", help="default: 10")

    group = parser.add_argument_group("the output", "Give reconstruct the same mesh options.")
    group.add_argument("--name", help="the files' prefix (default: such as LRG_NGC, or MOCK_NGC without a preset)")
    group.add_argument("--nmesh", type=numbers, metavar="N[,N,N]", help="of the linear field")
    group.add_argument("--cellsize", type=float, help="instead of --nmesh (default: R/3)")
    group.add_argument("--smoothing-radius", type=float, metavar="R", help="default: the preset's, or 10")
    options.add_overwrite(parser)
    inputs.add_reading_options(parser)


def run(args: Namespace) -> None:
    from largerecon.catalog.reading import read_catalog
    from largerecon.jobs.cut_sky import make_cut_sky

    survey_keywords = options.get_given_options(args, *_SURVEY_READING_OPTIONS)
    box_keywords = {
        key: value for key, value in inputs.get_reading_keywords(args).items() if key not in survey_keywords
    }
    box = read_catalog(args.box, **box_keywords)
    randoms = args.randoms and read_catalog(args.randoms, columns=args.randoms_columns, **survey_keywords)
    keywords = options.get_given_options(args, *_OPTIONS) | survey_keywords
    mock = make_cut_sky(box, args.output_directory, randoms=randoms, **keywords)
    print(f"{args.output_directory} holds {mock}")
    if mock.box_linear is None:
        print("The box has no linear field, so the store has none: give --linear to score a reconstruction.")
