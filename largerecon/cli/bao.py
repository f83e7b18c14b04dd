"""Measure the BAO scale of a survey or a box, after standard reconstruction and after the correction."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from largerecon.cli import options, reconstruct
from largerecon.errors import InputError, resolve_path

if TYPE_CHECKING:
    from largerecon.jobs.bao import BaoResult

_FIT_OPTIONS = ("statistic", "zbins", "spectrum", "rd", "ells", "kmin", "kmax", "smin", "smax", "scratch", "cosmology")
_CATALOG_OPTIONS = (
    *("model", "device", "randoms", "zrange", "density", "weight", "to_redshift_space", "boxsize", "columns"),
    *reconstruct.PARAMETERS,
)
BGS_PRIORS = {"sigma_par": (8.0, 2.0)}  # DESI's, for its lowest redshifts
FITS_FILE, FIGURE_FILES = "fits.nc", ("bao.pdf", "bao.png")


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("catalog", metavar="source", help="a catalogue, or a store that reconstruct wrote")
    parser.add_argument("out", help="the directory for the fits, the multipoles, the figure and a catalogue's store")
    add = parser.add_argument_group("the fit").add_argument
    add("--combine", nargs="+", default=[], metavar="STORE", help="other regions, such as the second Galactic cap")
    add("--zbins", type=options.parse_numbers, metavar="Z,Z,...", help="the edges of redshift bins (default: one bin)")
    add("--statistic", type=str.lower, choices=("power", "xi"), help="default: power")
    add("--ells", type=options.parse_numbers, metavar="0,2", help="default: 0,2")
    add("--kmin", type=float, help="in h/Mpc (default: 0.02)")
    add("--kmax", type=float, help="default: 0.3 for the standard field and 0.5 for the corrected one")
    add("--smin", type=float, help="in Mpc/h, for xi (default: 50)")
    add("--smax", type=float, help="default: 150")
    add("--spectrum", metavar="FILE", help="rows of k and the linear P(k) (default: the fiducial cosmology's)")
    add("--rd", type=float, help="the sound horizon of --spectrum, in Mpc/h")
    add("--scratch", metavar="DIR", help="for large transforms (default: the store's directory)")
    add = parser.add_argument_group("the correction of a catalogue").add_argument
    add("--model", help="halos, halos-mass, galaxies (the default), or a model file")
    add("--device", help="cpu (the default), cuda or cuda:N")
    reconstruct.add_reconstruction_options(parser)
    options.add_allow_mismatch(parser)
    options.add_overwrite(parser)


def run(args: Namespace) -> None:
    keywords = options.get_engine_keywords(args) | options.get_given_options(args, *_FIT_OPTIONS)

    from largerecon.engine.store.metadata import METADATA_FILE, read_group
    from largerecon.jobs.bao import measure_bao
    from largerecon.stats.bao.result import format_fits
    from largerecon.tables.presets import get_preset

    directory, path = resolve_path(args.out), resolve_path(args.catalog)
    _check_outputs(directory, args.overwrite)
    keywords |= {"priors": BGS_PRIORS} if get_preset(args.preset) == get_preset("desi-bgs") else {}
    if path.suffix == ".nc" or ((path / METADATA_FILE).exists() and "delta_rec" in read_group(path).arrays):
        if unused := [name for name in _CATALOG_OPTIONS if getattr(args, name) not in (None, False)]:
            raise InputError(f"--{unused[0].replace('_', '-')} is for a catalogue, and {path} is a reconstruction")
        result = measure_bao([path, *args.combine], **keywords)
    elif args.combine:
        raise InputError("--combine is for stores: run reconstruct --model on each region first")
    else:
        catalog, job_keywords = reconstruct.read_job_arguments(args)
        keywords |= job_keywords | options.get_given_options(args, "model", "device", "allow_mismatch", "overwrite")
        result = measure_bao(catalog, directory / "run.zarr", **keywords)
    if options.is_root_process(args):
        print(format_fits(result.fits), flush=True)
        _write_outputs(result, directory)
        print(f"wrote {Path(args.out, FITS_FILE)}, the multipoles and {Path(args.out, FIGURE_FILES[0])}")


def _check_outputs(directory: Path, overwrite: bool) -> None:
    """The fits are written first, so they identify the directory's other outputs as ours."""
    import xarray as xr

    from largerecon.engine.store.files import check_directory_writable
    from largerecon.stats.exchange.writing import check_multipoles_path

    if directory.is_file() or (directory / "zarr.json").exists():
        raise InputError(f"{directory} is not a directory for results: the last argument is where they go")
    check_directory_writable(directory)
    for path in directory.glob("multipoles_*.h5"):
        check_multipoles_path(path, overwrite)
    if not (existing := [name for name in (FITS_FILE, *FIGURE_FILES) if (directory / name).exists()]):
        return
    try:
        with xr.open_dataset(directory / FITS_FILE) as fits:
            is_own = {"significance", "best_fit"} <= set(fits)
    except (OSError, ValueError):
        is_own = False
    if not is_own:
        raise InputError(
            f"{directory / existing[0]} is not from this command, so it is never replaced: choose another path"
        )
    if not overwrite:
        raise InputError(f"{directory / FITS_FILE} exists: choose another directory, or replace it with --overwrite")


def _write_outputs(result: "BaoResult", directory: Path) -> None:
    from largerecon import plot
    from largerecon.engine.store.files import replace_file
    from largerecon.stats.exchange import write_multipoles

    directory.mkdir(parents=True, exist_ok=True)
    with replace_file(directory / FITS_FILE) as temporary_path:
        result.fits.to_netcdf(temporary_path)
    paths = {directory / f"multipoles_{method}_{zbin}.h5": item for (zbin, method), item in result.multipoles.items()}
    for path, measurement in paths.items():
        write_multipoles(measurement, path, overwrite=True)
    for stale_path in set(directory.glob("multipoles_*.h5")) - paths.keys():  # of the fits that were replaced
        stale_path.unlink()
    figure: Any = plot.bao_summary(result.fits)
    for name in FIGURE_FILES:
        with replace_file(directory / name) as temporary_path:
            figure.savefig(temporary_path, dpi=150, format=Path(name).suffix[1:])
