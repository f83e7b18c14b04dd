"""Make a training pair from a catalogue and its linear field or initial particles."""

from argparse import ArgumentParser, Namespace

from largerecon.cli import inputs, options


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("catalog", help="a catalogue file or directory")
    add("linear", help="a mesh (.npy, .npz, BigFile, Zarr), or the initial particles")
    add("store", help="the Zarr store to write")
    add("--nmesh", type=options.parse_numbers, metavar="N[,N,N]", help="nodes a side")
    add("--cellsize", type=float, help="instead of --nmesh (default: 3.90625 Mpc/h)")
    add("--linear-redshift", type=float, metavar="Z", help="of the linear field, if its file does not say")
    add(
        "--linear-origin",
        type=options.parse_numbers,
        metavar="X[,Y,Z]",
        help="of its first sample (default: the box's)",
    )
    options.add_overwrite(parser)
    inputs.add_reading_options(parser)


def run(args: Namespace) -> None:
    from largerecon.training.pairs import make_pair

    keywords = options.get_given_options(args, "nmesh", "cellsize", "linear_redshift", "linear_origin", "overwrite")
    pair = make_pair(inputs.read_catalog_argument(args.catalog, args), args.linear, args.store, **keywords)
    print(f"wrote {args.store}: r = {pair.correlation:.3f} on large scales")
