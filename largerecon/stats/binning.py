"""Bins of k and |μ|, and the multipoles that follow from sums in them."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from largerecon.backends.base import ModeBins
from largerecon.errors import InputError, parse_integer, parse_number
from largerecon.grid import Grid, parse_direction
from largerecon.stats.options import SpectrumOptions

MAX_BINS, MAX_ELL = 10**5, 8


def make_bins(grid: Grid, options: SpectrumOptions, windows: tuple[bool, bool], shot_noise: float) -> ModeBins:
    """The bins that `options` describe. `windows` says which of the two fields to divide by the CIC window."""
    if options.mu is not None and options.ells is not None:
        raise InputError("give mu or ells, not both")
    mu_count = 1 if options.mu is None else parse_integer("mu", options.mu, minimum=1)
    edges = make_edges(grid, options)
    if (len(edges) - 1) * mu_count > MAX_BINS:
        raise InputError(f"the limit is {MAX_BINS} bins: use a wider dk or fewer bins of mu")
    is_isotropic = options.mu is None and options.ells is None
    line_of_sight = parse_direction("z" if is_isotropic else options.los)
    moment_count = 0 if options.ells is None else max(parse_ells(options.ells)) // 2
    factors = tuple(_compute_window_factors(n, windows) for n in grid.shape)
    return ModeBins(edges, mu_count, line_of_sight, moment_count, factors, shot_noise)


def make_edges(grid: Grid, options: SpectrumOptions) -> np.ndarray:
    if options.edges is None:
        dk = 2 * np.pi / min(grid.boxsize) if options.dk is None else parse_number("dk", options.dk, above=0)
        kmax = np.pi / grid.cell.max() if options.kmax is None else parse_number("kmax", options.kmax, minimum=dk)
        bin_count = int(np.clip(kmax / dk + 1e-6, 1, MAX_BINS + 1))
        return (np.arange(bin_count + 1) + 0.5) * dk
    edges = np.array([parse_number("edges", edge) for edge in np.ravel(options.edges)])
    if (
        np.ndim(options.edges) != 1
        or len(edges) < 2
        or not (np.diff(edges) > 0).all()
        or not 0 <= edges[0] < edges[-1] < np.inf
    ):
        raise InputError("edges must be two or more finite wavenumbers that rise from zero or above")
    return edges


@lru_cache(maxsize=16)
def _compute_window_factors(n: int, windows: tuple[bool, bool]) -> np.ndarray:
    """By mode number on one axis: the inverse window of each field, and aliased shot noise (Jing 2005, Eq. 20)."""
    frequency = np.fft.fftfreq(n)
    inverse_windows = [np.sinc(frequency) ** -2.0 if has_window else np.ones(n) for has_window in windows]
    return np.array([*inverse_windows, 1 - 2 / 3 * np.sin(np.pi * frequency) ** 2])


def parse_ells(ells: ArrayLike) -> list[int]:
    """Validated multipole orders. Odd ones vanish for a real field with a fixed line of sight."""
    result = [parse_integer("ells", ell) for ell in np.ravel(ells)]
    if not result or any(ell % 2 or ell > MAX_ELL for ell in result):
        raise InputError(f"ells must be even and at most {MAX_ELL}, not {result}")
    return result


def compute_multipoles(moments: np.ndarray, ells: Sequence[int]) -> np.ndarray:
    """(2ℓ + 1) ⟨f Lℓ(μ)⟩ for each ℓ, from ⟨f μ⁰⟩, ⟨f μ²⟩, ... along the last axis."""
    polynomials = ((2 * ell + 1) * np.polynomial.legendre.leg2poly([0] * ell + [1])[::2] for ell in ells)
    return np.stack([moments[..., : len(terms)] @ terms for terms in polynomials], -1)
