"""Band-limited resampling of a periodic mesh, one axis at a time so that it needs little memory."""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import fft

from largerecon.backends.fft import split_planes
from largerecon.grid import Grid


def filter_axis(values: np.ndarray, out: np.ndarray, axis: int, boxsize: float, factor: Callable) -> np.ndarray:
    """Multiply the modes along an axis by `factor(k)`, and keep those that `out` can hold. It may be `values`."""
    source, target = np.moveaxis(values, axis, -1), np.moveaxis(out, axis, -1)
    count = target.shape[-1]
    weights = factor(2 * np.pi / boxsize * np.arange(count // 2 + 1)).astype(np.complex64)
    for planes in split_planes(len(source), source[0].size):
        modes = fft.rfft(source[planes], norm="forward")[..., : len(weights)]
        target[planes] = fft.irfft(modes * weights, count, norm="forward")
    return out


def _compute_translation(distance: float, k: np.ndarray) -> np.ndarray:
    return np.exp(1j * k * distance)


def resample(values: np.ndarray, old: Grid, new: Grid) -> np.ndarray:
    """The field at the nodes of a grid that is no finer, with a sharp cut at its Nyquist wavenumber."""
    for axis, count in enumerate(new.shape):
        distance = new.origin[axis] - old.origin[axis]
        if count != old.shape[axis] or distance:
            out = np.empty((*values.shape[:axis], count, *values.shape[axis + 1 :]), np.float32)
            values = filter_axis(values, out, axis, old.boxsize[axis], partial(_compute_translation, distance))
    return values
