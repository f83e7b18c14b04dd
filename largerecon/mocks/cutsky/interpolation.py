"""A periodic field at the nodes of any other mesh, by Fourier interpolation."""

from functools import partial
from uuid import uuid4

import numpy as np

from largerecon.engine.store import Array, choose_chunks
from largerecon.grid import Grid


def build_interpolation_matrix(source: Grid, target: Grid, axis: int) -> np.ndarray:
    """(target nodes, source nodes) along one axis. Modes above the target's Nyquist frequency are removed."""
    length, period = source.shape[axis], source.boxsize[axis]
    mode_numbers = np.arange(min(length // 2, int(period / (2 * target.cell[axis]) + 1e-6)) + 1)
    # Each mode stands for ±k, except the mean and the source's own Nyquist mode.
    multiplicity = np.where((mode_numbers == 0) | (2 * mode_numbers == length), 1, 2)
    target_waves, source_waves = (
        np.exp(2j * np.pi / period * np.outer(grid.get_coordinates(axis), mode_numbers)) for grid in (target, source)
    )
    return ((target_waves * multiplicity / length) @ source_waves.conj().T).real.astype(np.float32)


def interpolate_periodic(values: np.ndarray, source: Grid, target: Grid, lazy: bool) -> Array:
    """`values`, which are on `source`, at the nodes of `target`. A lazy result is computed block by block."""
    matrices = [build_interpolation_matrix(source, target, axis) for axis in range(3)]
    if not lazy:
        return _apply_matrices(values, *matrices)
    import dask.array as da

    chunks = da.core.normalize_chunks((*choose_chunks(target.shape)[:2], -1), target.shape)
    meta = np.empty((0, 0, 0), np.float32)
    return da.map_blocks(
        partial(_compute_block, values, matrices), chunks=chunks, meta=meta, name=f"linear-{uuid4().hex}"
    )


def _compute_block(values: np.ndarray, matrices: list[np.ndarray], block_info: dict) -> np.ndarray:
    spans = block_info[None]["array-location"]
    return _apply_matrices(values, *(matrix[slice(*span)] for matrix, span in zip(matrices, spans, strict=True)))


def _apply_matrices(values: np.ndarray, x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    return y @ np.tensordot(x, values, 1) @ z.T
