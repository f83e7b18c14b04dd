"""Score a store's fields against the true linear field: r(k), T(k) and the BAO error."""

from argparse import ArgumentParser, Namespace

from largerecon.cli import options, tables


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("store")
    parser.add_argument("truth", help="a store from simulate, populate, cutsky or pair, or an .npz with the key linear")
    parser.add_argument("--volume", type=float, default=1e9, help="for the BAO error, in (Mpc/h)³ (default: 1e9)")
    tables.add_spectrum_options(parser)
    parser.set_defaults(dk=0.05, kmax=0.5)


def run(args: Namespace) -> None:
    keywords = tables.get_spectrum_keywords(args)

    from largerecon.catalog.linear import read_linear
    from largerecon.engine.store import open_run
    from largerecon.stats import bao_error, compare

    store, truth = open_run(args.store), read_linear(args.truth)
    names = tables.select_field_names(store, args.field)
    scores = {name: compare(store[name], truth, mask=store.get("footprint"), **keywords) for name in names}
    errors = {name: bao_error(score, args.volume) for name, score in scores.items()}
    table = scores[names[0]][["modes"]].assign_attrs({f"bao_error_{name}": error for name, error in errors.items()})
    for prefix, variable in (("r", "r"), ("T", "transfer")):
        table = table.assign({f"{prefix}_{name}": score[variable] for name, score in scores.items()})
    tables.report_table(args, table, scores.values())
    summary = ", ".join(f"{name} {error:.3%}" for name, error in errors.items())
    options.print_on_root(args, f"BAO error in {args.volume:g} (Mpc/h)³: {summary}")
