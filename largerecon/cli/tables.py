"""What `power` and `evaluate` share: their options, and printing or saving a table of spectra."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from largerecon.cli import options
from largerecon.errors import InputError, parse_choice, resolve_path

if TYPE_CHECKING:
    import xarray as xr

FORMATS = (".csv", ".nc", ".zarr")


def add_spectrum_options(parser: ArgumentParser) -> None:
    parser.add_argument("--field", action="append", help="delta_g, delta_rec or delta_lin (default: all that it has)")
    group = parser.add_argument_group("bins and output")
    group.add_argument("--dk", type=float, help="the width of a bin, in h/Mpc")
    group.add_argument("--kmax", type=float, help="the centre of the last bin")
    group.add_argument("--mu", type=int, metavar="N", help="also bin in |μ|")
    group.add_argument("--output", metavar="FILE", help=f"save the table: {', '.join(FORMATS)}")
    group.add_argument("--scratch", metavar="DIR", help="for large transforms (default: the store's directory)")
    options.add_allow_mismatch(parser)
    options.add_overwrite(parser)
    options.add_engine(parser)


def get_spectrum_keywords(args: Namespace) -> dict[str, Any]:
    """The keywords of `power_spectrum` and `compare`. `--output` is validated here, before any computation."""
    engine_keywords = options.get_engine_keywords(args)
    if args.output is not None:
        from largerecon.engine.store.tables import check_table_path

        output = resolve_path(args.output)
        parse_choice("the suffix of --output", output.suffix, FORMATS)
        inputs = [resolve_path(getattr(args, name)) for name in ("store", "truth") if name in args]
        if options.is_root_process(args):
            check_table_path(output, args.overwrite, inputs)
    return options.get_given_options(args, "dk", "kmax", "mu", "scratch", "allow_mismatch") | engine_keywords


def select_field_names(run: "xr.Dataset", names: list[str] | None) -> list[str]:
    present = [str(name) for name in run.data_vars if run[name].dims == ("x", "y", "z")]
    ordered = [name for name in ("delta_g", "delta_rec", "delta_lin", "linear") if name in present]
    if not ordered:
        raise InputError("the store holds no density field")
    return [parse_choice("--field", name, ordered) for name in names or ordered]


def report_table(args: Namespace, table: "xr.Dataset", spectra: Iterable["xr.Dataset"]) -> None:
    """Print the table, and save it with the record of any check that was overridden for its fields or `spectra`."""
    if not options.is_root_process(args):
        return
    from largerecon.checks.override import OVERRIDE_ATTRIBUTE
    from largerecon.engine.store import open_run
    from largerecon.engine.store.tables import to_frame, write_table

    print(to_frame(table).to_string(index=False, float_format="{:.5g}".format))
    if args.output is not None:
        run_attrs = open_run(args.store).attrs
        records = [attrs.get(OVERRIDE_ATTRIBUTE) for attrs in (run_attrs, *(spectrum.attrs for spectrum in spectra))]
        if {"delta_lin", "r_delta_lin"} & {*table, getattr(args, "cross", None)}:
            records.append(run_attrs.get(f"delta_lin_{OVERRIDE_ATTRIBUTE}"))
        overrides = {record for record in records if record}
        if overrides:
            table = table.assign_attrs({OVERRIDE_ATTRIBUTE: "; ".join(sorted(overrides))})
        write_table(table, resolve_path(args.output))
