"""Write the shifted data and randoms, with their other columns and in their own formats."""

from argparse import ArgumentParser, Namespace

from largerecon.cli import options, reconstruct


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("catalog", help="a catalogue file or directory")
    parser.add_argument("out", help="the directory to write in; each file keeps its name")
    parser.add_argument("--store", help="keep the displacement in this Zarr store, and not in memory")
    options.add_allow_mismatch(parser)
    options.add_overwrite(parser)
    reconstruct.add_reconstruction_options(parser)


def run(args: Namespace) -> None:
    from largerecon.jobs.shifted_files import write_shifted

    catalog, keywords = reconstruct.read_job_arguments(args)
    keywords |= options.get_given_options(args, "store", "overwrite", "allow_mismatch")
    for path in write_shifted(catalog, args.out, **keywords):
        options.print_on_root(args, f"wrote {path}")
