"""The CPU back end: numba and pyFFTW."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from largerecon.backends import cic, fft, resampling, shifts
from largerecon.backends.base import CIC, LatticePlanes, PaintTerm, Shift, VectorBlock
from largerecon.backends.binning import bin_modes
from largerecon.grid import Block, Grid, Shape


class NumbaBackend:
    """`Backend` describes the methods."""

    plan_planes, plan_pencils, bin_modes = fft.Planes, fft.Pencils, staticmethod(bin_modes)

    def allocate(self, shape: Shape, dtype: DTypeLike) -> np.ndarray:
        return np.empty(shape, dtype)

    def split_pointwise(self, shape: Shape) -> list[slice]:
        return fft.split_planes(shape[0], math.prod(shape[1:]))  # so that NumPy's temporaries stay in cache

    def paint_particles(
        self,
        grid: Grid,
        block: Block,
        terms: Sequence[PaintTerm],
        offset: float,
        padding: Shape,
        displacement: VectorBlock | None,
        out: np.ndarray,
    ) -> list[float]:
        field = displacement and cic.wrap_vector_field(*displacement, grid)

        def paint_part(part: Block, dtype: DTypeLike) -> np.ndarray:
            """The results of `flush_paint_buffer` for each term."""
            paint_buffer, results = cic.allocate_paint_buffer(part, grid, dtype), []
            for index, term in enumerate(terms):
                operator = term.shift and shifts.make_operator(term.shift, grid)
                for points in term.iterate_points(part.pad(padding)):
                    if term.resampler != CIC and isinstance(points, np.ndarray):
                        resampling.paint_resampled_points(paint_buffer, points, *term.resampler)
                    elif operator is None:
                        cic.paint_points(paint_buffer, points)
                    elif isinstance(points, LatticePlanes):
                        shifts.paint_shifted_lattice(paint_buffer, field, operator, *points)
                    else:
                        shifts.paint_shifted_points(paint_buffer, field, operator, points)
                is_first, target = index == 0, out[part.get_slices(block)]
                results.append(
                    cic.flush_paint_buffer(paint_buffer, term.scale, offset * is_first, not is_first, target)
                )
            return np.array(results)

        results = paint_part(block, np.float32)
        if results[:, 1].any():  # by halves, so that the float64 buffer needs no more memory
            halves = block.split((-(-block.shape[0] // 2), *block.shape[1:]))
            results = np.sum([paint_part(half, np.float64) for half in halves], 0)
        return [*results[:, 0].tolist(), float(results[-1, 2])]

    def interpolate_field(
        self, grid: Grid, displacement: VectorBlock, shift: Shift, batches: Sequence[np.ndarray], out: np.ndarray
    ) -> None:
        field, operator = cic.wrap_vector_field(*displacement, grid), shifts.make_operator(shift, grid)
        for points in batches:
            shifts.store_shifts(field, operator, points, out)

    def count_paint_bytes(self, block_shape: Shape) -> int:
        return 4 * (block_shape[0] + 1) * (block_shape[1] + 1) * block_shape[2]

    def count_plane_bytes(self, grid: Grid) -> int:
        return 24 * max(grid.shape[1] * grid.shape[2], fft.BATCH)

    def count_pencil_bytes(self, spectrum_shape: Shape, input_count: int) -> int:
        return 48 * (input_count + 1) * max(spectrum_shape[0] * spectrum_shape[2], fft.BATCH)  # with a factor's arrays
