"""The correlation function."""

from typing import Unpack

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from largerecon.errors import InputError, parse_number
from largerecon.grid import Grid
from largerecon.stats.bessel import average_bessel, compute_taper
from largerecon.stats.binning import MAX_BINS
from largerecon.stats.fields import FieldLike, get_attrs, parse_fields
from largerecon.stats.options import FieldKeywords, SpectrumOptions
from largerecon.stats.spectra import measure_power
from largerecon.stats.stacks import map_stack

MAX_SHELLS = 1000
PHASE_STEP = 0.04  # Δk × smax: the Bessel functions are linear across a bin of k to 1e-4


def make_shell_edges(edges: ArrayLike | None, ds: float, smax: float | None, half_box: float) -> np.ndarray:
    if edges is None:
        ds = parse_number("ds", ds, above=0)
        smax = min(200.0, half_box) if smax is None else parse_number("smax", smax, minimum=ds)
        edges = np.arange(min(int(smax / ds + 1e-9), MAX_SHELLS + 1) + 1) * ds
    edges = np.array([parse_number("edges", edge, minimum=0) for edge in np.ravel(edges)])
    if not 2 <= len(edges) <= MAX_SHELLS + 1 or (np.diff(edges) <= 0).any() or edges[-1] > half_box:
        raise InputError(
            f"smax and ds, or edges, must make from 1 to {MAX_SHELLS} shells whose separations rise "
            f"within half the box, {half_box:g} Mpc/h"
        )
    return edges


def correlation_function(
    field: FieldLike,
    other: FieldLike | None = None,
    *,
    ells: ArrayLike | None = None,
    ds: float = 4.0,
    smax: float | None = None,
    edges: ArrayLike | None = None,
    compensate: bool = True,
    shot_noise: bool | float | xr.DataArray | None = None,
    allow_mismatch: bool = False,
    **keywords: Unpack[FieldKeywords],
) -> xr.Dataset:
    """ξ(s), or its multipoles `ells`, as `xi`, averaged over shells `ds` Mpc/h thick out to `smax`, or between `edges`.

    It is the sum of P(k) Lℓ(μ) jℓ(ks) over the mesh's modes, so it runs out of core as spectra do. The field is
    compensated for the CIC window and has its recorded shot noise taken out, unless the keywords, which are
    `power_spectrum`'s, say otherwise. Modes past half the Nyquist frequency are tapered away, since a sharp cut
    would ring: this smooths ξ over about one cell.
    """
    if unused := keywords.keys() & {"dk", "kmax", "mu"}:
        raise InputError(f"a correlation function has no {min(unused)}: its bins are ds and smax, or edges, and ells")

    def measure_xi(field: FieldLike, other: FieldLike | None, shot_noise: float | xr.DataArray | None) -> xr.Dataset:
        grid, _ = parse_fields([field], keywords.get("boxsize"))
        shell_edges, nyquist = make_shell_edges(edges, ds, smax, min(grid.boxsize) / 2), np.pi / grid.cell.max()
        bin_count = int(np.clip(nyquist * shell_edges[-1] / PHASE_STEP, 1, MAX_BINS))
        options = SpectrumOptions(
            edges=np.linspace(0, nyquist, bin_count + 1), ells=0 if ells is None else ells, **keywords
        )
        if shot_noise is None:
            shot_noise = other is None and "shot_noise" in get_attrs(field)
        spectrum = measure_power(
            options, field, other, shot_noise, compensate=compensate, allow_mismatch=allow_mismatch
        )
        return _transform_to_shells(spectrum.dropna("k"), shell_edges, grid)

    result = map_stack(measure_xi, field, other, shot_noise)
    return result.squeeze("ell", drop=True) if ells is None else result


def _transform_to_shells(spectrum: xr.Dataset, edges: np.ndarray, grid: Grid) -> xr.Dataset:
    """The multipoles of ξ, each averaged over the volume of a shell."""
    k, ells, s = spectrum.k_mean.data, spectrum["ell"].data, (edges[:-1] + edges[1:]) / 2
    weights = spectrum.modes.data * compute_taper(k, np.pi / grid.cell.max()) / grid.volume
    xi = np.einsum("lsk,kl->sl", average_bessel(ells, edges, k), spectrum.power.data * weights[:, None])
    coords = {"s": ("s", s, {"long_name": "s", "units": "Mpc/h"}), "ell": spectrum.ell}
    return xr.Dataset({"xi": (("s", "ell"), xi, {"long_name": "ξ(s)", "units": "1"})}, coords, spectrum.attrs)
