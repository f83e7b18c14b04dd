"""Print the power spectra of a store's fields."""

from argparse import ArgumentParser, Namespace

from largerecon.cli import options, tables


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("store")
    parser.add_argument("--cross", metavar="FIELD", help="give the cross spectra with this field")
    parser.add_argument("--ells", type=options.parse_numbers, metavar="0,2,4", help="give these multipoles")
    tables.add_spectrum_options(parser)


def run(args: Namespace) -> None:
    keywords = tables.get_spectrum_keywords(args) | options.get_given_options(args, "ells")

    from largerecon.engine.store import open_run
    from largerecon.stats import power_spectrum

    store = open_run(args.store)
    other = store[tables.select_field_names(store, [args.cross])[0]] if args.cross else None
    names = tables.select_field_names(store, args.field)
    spectra = {name: power_spectrum(store[name], other, **keywords) for name in names}
    table = spectra[names[0]][["k_mean", "modes"]].assign({name: spectrum.power for name, spectrum in spectra.items()})
    tables.report_table(args, table, spectra.values())
