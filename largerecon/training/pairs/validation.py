"""Whether a catalogue grew from a linear field, judged on large scales."""

import itertools

import numpy as np
import xarray as xr
from scipy import fft

from largerecon.backends import cic
from largerecon.backends.points import encode_points
from largerecon.catalog import Catalog
from largerecon.engine.store import get_grid
from largerecon.errors import InputError
from largerecon.grid import AXES, Grid
from largerecon.tables.columns import load_rows, split_rows
from largerecon.training.pairs.resampling import resample

CELL = 7.8125  # Mpc/h: fine enough for the modes that are tested
CORRELATION_KMAX, OFFSET_KMAX = 0.1, 0.25  # h/Mpc
MIN_CORRELATION = 0.5
MAX_OFFSET_CHI2 = 30.0  # of an offset, with three degrees of freedom
MIN_BIAS, MAX_BIAS = 0.2, 20.0


def _paint_contrast(catalog: Catalog, grid: Grid) -> np.ndarray:
    paint_buffer = cic.allocate_paint_buffer(grid.block, grid)
    for rows in split_rows(len(catalog)):
        cic.paint_points(paint_buffer, encode_points(load_rows(catalog.position, rows), grid))
    return cic.get_painted_values(paint_buffer) * np.float32(grid.size / len(catalog)) - 1


def _diagnose_mismatch(tracers: np.ndarray, linear: np.ndarray, large_modes: np.ndarray, grid: Grid) -> str:
    """The order of axes and the offset at which the two fields would correlate, if there are any."""
    for order in itertools.permutations(range(3)):
        transposed = linear.transpose(order)
        if transposed.shape == linear.shape:
            norm = np.linalg.norm(tracers[large_modes]) * np.linalg.norm(transposed[large_modes])
            r = fft.ifftn(tracers * transposed.conj() * large_modes, norm="forward").real / norm
            if r.max() > 0.7:
                offset = grid.cell * np.unravel_index(r.argmax(), r.shape)
                axes = "" if order == (0, 1, 2) else f"its axes in the order {order} and "
                return f"they would match with {axes}the field moved by about {offset.round().tolist()} Mpc/h"
    return "check that both come from the same seed"


def _fit_offset(cross: np.ndarray, k: np.ndarray) -> tuple[np.ndarray, float]:
    """The translation s of which the modes have the phase exp(−i k·s), and its χ² against none."""
    terms, slope = k * cross.imag, np.square(k) @ cross.real
    # A mode and its conjugate are one measurement.
    return -terms.sum(1, float) / slope, float(np.sum(terms.sum(1) ** 2 / (2 * np.square(terms).sum(1) + 1e-30)))


def check_pair(catalog: Catalog, linear: xr.DataArray) -> float:
    """The correlation of the tracers with the field on large scales. Raises `InputError` if they are not a pair."""
    linear_grid, name = get_grid(linear), catalog.attrs.get("source", "the catalogue")
    boxsize = catalog.require("boxsize", "a pair")
    if not np.allclose(linear_grid.boxsize, boxsize, rtol=1e-4):
        raise InputError(
            f"{name} has a box of {boxsize.tolist()}, and its linear field one of {list(linear_grid.boxsize)}"
        )
    grid = Grid.create(
        np.minimum(linear_grid.shape, np.clip(np.rint(boxsize / CELL), 16, 192)), boxsize, linear_grid.origin
    )
    tracers = fft.fftn(_paint_contrast(catalog, grid))
    truth = fft.fftn(resample(linear.transpose(*AXES).to_numpy(), linear_grid, grid))
    axes = [
        (2 * np.pi * fft.fftfreq(n, cell)).astype(np.float32) for n, cell in zip(grid.shape, grid.cell, strict=True)
    ]
    k = np.array(np.meshgrid(*axes, indexing="ij"))
    k_norm = np.linalg.norm(k, axis=0)
    min_kmax = 3.5 * 2 * np.pi / grid.volume ** (1 / 3)  # a sphere of about 180 modes
    large_modes = (k_norm > 0) & (k_norm < max(CORRELATION_KMAX, min_kmax))
    cross, power = np.vdot(truth[large_modes], tracers[large_modes]).real, np.linalg.norm(truth[large_modes]) ** 2
    r = float(cross / (np.sqrt(power) * np.linalg.norm(tracers[large_modes]) or np.inf))
    if not r > MIN_CORRELATION:
        cause = _diagnose_mismatch(tracers, truth, large_modes, grid) if r else "the field or the tracers are uniform"
        raise InputError(f"{name} does not correlate with its linear field (r = {r:.2f} on large scales): {cause}")
    if not MIN_BIAS < cross / power < MAX_BIAS:
        raise InputError(
            f"{name} has a bias of {cross / power:.3g} against its linear field: check the field's redshift"
        )
    offset_modes = (k_norm > 0) & (k_norm < min(max(OFFSET_KMAX, min_kmax), 0.9 * np.pi / grid.cell.max()))
    offset, chi2 = _fit_offset(tracers[offset_modes] * truth[offset_modes].conj(), k[:, offset_modes])
    if chi2 > MAX_OFFSET_CHI2 and (abs(offset) > np.maximum(linear_grid.cell / 4, 1)).any():
        raise InputError(
            f"{name} is offset from its linear field by about {offset.round(1).tolist()} Mpc/h: if the field's samples "
            "are at the centres of its cells, say where the first is with linear_origin= (--linear-origin)"
        )
    return r
