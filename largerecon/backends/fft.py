"""The passes of a 3-D real transform in float32, a few planes at a time so that they run in cache.

Plans are estimated, never measured: that needs no planning time or wisdom file, and gives the same bits in every
process. FFTW estimates well only for complex transforms with contiguous output, so every one here is such. Along z,
two real rows go through as one complex row, in half the time of its real transform. Nothing here is normalised.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyfftw

from largerecon.backends.points import as_kernel_input, compile_kernel
from largerecon.modes import Modes

BATCH = 2**16  # elements a call: enough to hide Python's overhead on small meshes


def split_planes(count: int, elements: int) -> list[slice]:
    """Slices over `count` planes of `elements` each, which make about BATCH elements a slice."""
    step = max(1, BATCH // elements)
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def _pad_shape(count: int, rows: int, length: int) -> tuple[int, int, int]:
    """The shape of complex rows that have one extra element, and are an odd multiple of 32 bytes apart.

    That aligns them for SIMD, and keeps a column out of a single cache set, which would be five times slower.
    """
    return count, rows, length + 1 + (3 - length) % 8


class _Lines:
    """Transforms of length n from the columns of each (n, width) `input`, or its `rows`, to the rows of `output`."""

    def __init__(self, direction: str, n: int, output: np.ndarray, rows: bool = False) -> None:
        count, width, _ = output.shape
        self.input = pyfftw.zeros_aligned(output.shape if rows else _pad_shape(count, n, width), np.complex64)
        source = (self.input if rows else self.input.swapaxes(1, 2))[:, :width, :n]
        plan = pyfftw.FFTW(source, output[..., :n], direction=f"FFTW_{direction}", flags=("FFTW_ESTIMATE",))
        self.output, self.run = output, plan.execute


def _allocate_outputs(*shapes: tuple[int, int, int]) -> list[np.ndarray]:
    """Padded arrays in the same memory, so that less has to stay in cache."""
    padded = [_pad_shape(*shape) for shape in shapes]
    memory = pyfftw.zeros_aligned(max(map(math.prod, padded)), np.complex64)
    return [np.ndarray(shape, memory.dtype, memory) for shape in padded]


class Planes:
    """Transforms over y and z, between real planes and those of the `modes`. Real rows may be longer than nz."""

    def __init__(self, modes: Modes) -> None:
        self.modes, (nx, self.ny, self.nz) = modes, modes.grid.shape
        self.count, self.ys = split_planes(nx, self.ny * self.nz)[0].stop, modes.numbers[1] % self.ny

    def _plan_lines(self, direction: str) -> tuple[_Lines, _Lines]:
        y, z = _allocate_outputs(
            (self.count, len(self.modes.numbers[2]), self.ny), (self.count, -(-self.ny // 2), self.nz)
        )
        return _Lines(direction, self.ny, y), _Lines(direction, self.nz, z, rows=direction == "FORWARD")

    @cached_property
    def _forward(self) -> tuple[_Lines, _Lines]:
        return self._plan_lines("FORWARD")

    @cached_property
    def _backward(self) -> tuple[_Lines, _Lines]:
        return self._plan_lines("BACKWARD")

    def forward(self, source: np.ndarray, out: np.ndarray) -> None:
        along_y, along_z = self._forward
        for planes in split_planes(len(source), self.ny * self.nz):
            _pair_rows(as_kernel_input(np.asarray(source[planes], np.float32)), self.nz, along_z.input.view(np.float32))
            along_z.run()
            _separate_modes(along_z.output.view(np.float32), self.nz, out.shape[2], along_y.input.view(np.float32))
            along_y.run()
            _gather_columns(along_y.output, self.ys, out[planes])

    def forward_radial_terms(
        self, source: np.ndarray, coordinates: Sequence[np.ndarray], outputs: Sequence[np.ndarray]
    ) -> None:
        """Transform the terms of (kx x + ky y + kz z)ⁿ / rⁿ × the source. Output a gets those with kxᵃ, without it.

        A term is a product over the axes, so those with one power of z share a transform along z.
        """
        (x, y, z), order = (axis.astype(np.float32) for axis in coordinates), len(outputs) - 1
        (along_y, along_z), kz = self._forward, self.modes.signed_k[2].ravel()
        ky = np.repeat(2 * np.pi * np.fft.fftfreq(self.ny, self.modes.grid.cell[1]), 2).astype(np.float32)
        rows, yz2 = along_y.input.view(np.float32), np.maximum(y[:, None] ** 2 + z**2, np.float32(1e-4))
        kz_factors = np.zeros(rows.shape[2], np.float32)
        kz_factors[: 2 * len(kz)] = np.repeat(kz, 2)
        sums = np.zeros((order + 1, *along_y.output.shape), np.complex64)
        for planes in split_planes(len(x), self.ny * self.nz):
            values = source[planes] / (x[planes, None, None] ** 2 + yz2) ** (order // 2)
            for z_power in range(order + 1):
                _pair_rows(as_kernel_input(values), self.nz, along_z.input.view(np.float32))
                along_z.run()
                _separate_modes(along_z.output.view(np.float32), self.nz, len(kz), rows)
                if z_power:
                    rows *= kz_factors**z_power
                for y_power in range(order + 1 - z_power):
                    if y_power:
                        rows *= y[:, None]
                    along_y.run()
                    x_power = order - y_power - z_power
                    factors = math.comb(order, z_power) * math.comb(order - z_power, y_power) * x[planes] ** x_power
                    term, total = along_y.output.view(np.float32), sums[x_power].view(np.float32)
                    _accumulate(term, factors, ky**y_power, z_power > 0, total)
                values *= z
            for total, out in zip(sums, outputs, strict=True):
                _gather_columns(total, self.ys, out[planes])

    def backward(self, source: np.ndarray, out: np.ndarray, orders: tuple[int, ...] = (0, 0)) -> float:
        """The field, differentiated `orders` times along y and z. Returns its largest magnitude."""
        y_weights, z_weights = map(self.modes.compute_derivative, (1, 2), orders)
        maxima = []
        for planes in split_planes(len(source), self.ny * self.nz):
            row_pairs = self._invert_z(self._invert_y(source[planes], y_weights), z_weights)
            maxima.append(_separate_rows(row_pairs.view(np.uint32), self.nz, out[planes].view(np.uint32)))
        return np.uint32(max(maxima)).view(np.float32).item()

    def add_radial_derivative(
        self, sources: Sequence[np.ndarray], coordinates: Sequence[np.ndarray], scale: float, out: np.ndarray
    ) -> None:
        """Add `scale` × rᵢrⱼ ∂ᵢ∂ⱼ / r² of a field. `sources` are its derivatives of order 0, 1 and 2 along x.

        x and y are constant along z, so the six terms are summed by their order along z, and take three transforms.
        """
        x, y, z = (axis.astype(np.float32) for axis in coordinates)
        along_y, along_z = self._backward
        y_sum, z_sum = (np.zeros(lines.output.shape, np.complex64).view(np.float32) for lines in (along_y, along_z))
        y_weights, z_weights = ([self.modes.compute_derivative(axis, n) for n in range(3)] for axis in (1, 2))
        y_powers, z_powers = ([np.repeat(axis**n, 2) for n in range(3)] for axis in (y, z))
        values = np.empty((self.count, self.ny, self.nz), np.float32)
        # A node at the observer has no direction, and rounding errors dominate very near it. Neither gets a term.
        min_r2 = (5e-4 * max(self.modes.grid.boxsize)) ** 2
        for planes in split_planes(len(x), self.ny * self.nz):
            for z_order in range(3):
                for y_order in range(3 - z_order):
                    x_order = 2 - y_order - z_order
                    multiplicity = 1 if 2 in (x_order, y_order, z_order) else 2
                    term = self._invert_y(sources[x_order][planes], y_weights[y_order])
                    _accumulate(term, multiplicity * x[planes] ** x_order, y_powers[y_order], y_order > 0, y_sum)
                term = self._invert_z(y_sum, z_weights[z_order])
                _accumulate(term, np.full(len(x[planes]), scale, np.float32), z_powers[z_order], z_order > 0, z_sum)
            _separate_rows(z_sum.view(np.uint32), self.nz, values.view(np.uint32))
            _add_over_r2(values, x[planes], y, z, min_r2, out[planes])

    def _invert_y(self, source: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """(planes, kz, y), as pairs of floats."""
        lines = self._backward[0]
        _scatter_rows(source, weights, self.ys, lines.input)
        lines.run()
        return lines.output.view(np.float32)

    def _invert_z(self, source: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """(planes, y, z) of half of the rows, each interleaved with one of the other half."""
        lines = self._backward[1]
        _pair_modes(source, weights, self.ny, lines.input.view(np.float32))
        lines.run()
        return lines.output.view(np.float32)


class Pencils:
    """Transforms over x, between arrays of (nx, a few rows, nz) and those of the `modes`."""

    def __init__(self, modes: Modes) -> None:
        self.nx, (_, ny, self.nz) = modes.grid.shape[0], map(len, modes.numbers)
        self.count, self.xs = split_planes(ny, self.nx * self.nz)[0].stop, modes.numbers[0] % self.nx
        (self.output,) = _allocate_outputs((self.count, self.nz, self.nx))

    @cached_property
    def _forward(self) -> _Lines:
        return _Lines("FORWARD", self.nx, self.output)

    @cached_property
    def _backward(self) -> _Lines:
        return _Lines("BACKWARD", self.nx, self.output)

    def forward(self, source: np.ndarray) -> np.ndarray:
        lines, out = self._forward, np.empty((len(self.xs), *source.shape[1:]), np.complex64)
        lines.input[: source.shape[1], :, : self.nz] = source.swapaxes(0, 1)
        lines.run()
        _gather_columns(lines.output, self.xs, out.swapaxes(0, 1))
        return out

    def backward(self, source: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
        """Of the modes times `weights`, which has one for each kx."""
        lines = self._backward
        _scatter_rows(source.swapaxes(0, 1), weights, self.xs, lines.input)
        lines.run()
        _gather_columns(lines.output, np.arange(self.nx), out.swapaxes(0, 1))


@compile_kernel
def _scatter_rows(source: np.ndarray, weights: np.ndarray, indices: np.ndarray, out: np.ndarray) -> None:
    """Put each weighted row at its index. The rows between them stay zero."""
    for c in range(len(source)):
        for i in range(len(indices)):
            row, target, weight = source[c, i], out[c, indices[i]], weights[i]
            for k in range(len(row)):
                target[k] = weight * row[k]


@compile_kernel
def _gather_columns(source: np.ndarray, indices: np.ndarray, out: np.ndarray) -> None:
    """Turn the columns at `indices` into rows."""
    for c in range(len(out)):
        for i in range(len(indices)):
            column, target = source[c, :, indices[i]], out[c, i]
            for k in range(len(target)):
                target[k] = column[k]


@compile_kernel
def _pair_rows(source: np.ndarray, nz: int, out: np.ndarray) -> None:
    """Make the first half of a plane's rows real parts, and the second imaginary. An odd middle row is both."""
    for c in range(len(source)):
        for j in range(out.shape[1]):
            a, b, target = source[c, j], source[c, j + source.shape[1] // 2], out[c, j]
            for k in range(nz):
                target[2 * k], target[2 * k + 1] = a[k], b[k]


@compile_kernel
def _separate_rows(source: np.ndarray, nz: int, out: np.ndarray) -> np.uint32:
    """Undo `_pair_rows`. As integers, magnitudes keep their order with NaN on top, and their maximum vectorises."""
    maximum, magnitude = np.uint32(0), np.uint32(2**31 - 1)
    for c in range(len(out)):
        for j in range(source.shape[1]):
            row, a, b = source[c, j], out[c, j], out[c, j + out.shape[1] // 2]
            for k in range(nz):
                a[k], b[k] = p, q = row[2 * k], row[2 * k + 1]
                maximum = max(maximum, max(np.uint32(p & magnitude), np.uint32(q & magnitude)))
    return maximum


@compile_kernel
def _separate_modes(source: np.ndarray, nz: int, mode_count: int, out: np.ndarray) -> None:
    """From the transform of a + ib, those of a and b, which are its Hermitian and anti-Hermitian parts."""
    half, last = np.float32(0.5), np.uint64(2 * nz)
    for c in range(len(source)):
        for j in range(source.shape[1]):
            row, a, b = source[c, j], out[c, j], out[c, j + out.shape[1] // 2]
            row[last], row[2 * nz + 1] = row[0], row[1]
            for k in range(mode_count):
                mirror = last - np.uint64(2 * k)
                pr, pi, qr, qi = row[2 * k], row[2 * k + 1], row[mirror], row[mirror + np.uint64(1)]
                a[2 * k], a[2 * k + 1] = half * (pr + qr), half * (pi - qi)
                b[2 * k], b[2 * k + 1] = half * (pi + qi), half * (qr - pr)


@compile_kernel
def _pair_modes(source: np.ndarray, weights: np.ndarray, ny: int, out: np.ndarray) -> None:
    """Undo `_separate_modes`, for modes that run down columns, times `weights`."""
    nz = out.shape[1]
    for c in range(len(source)):
        for k in range(len(weights)):
            a, b, wr, wi = source[c, k], source[c, k, ny // 2 * 2 :], weights[k].real, weights[k].imag
            is_real = k == 0 or 2 * k == nz  # a mode that is its own mirror image is real
            for side in range(2 - is_real):
                sign = np.float32(0 if is_real else 1 - 2 * side)
                target, sr, si = out[c, nz - k if side else k], sign * wr, sign * wi
                for j in range((ny + 1) // 2):
                    ar, ai, br, bi = a[2 * j], a[2 * j + 1], b[2 * j], b[2 * j + 1]
                    target[2 * j] = wr * ar - wi * ai - sr * bi - si * br
                    target[2 * j + 1] = wr * br - wi * bi + sr * ai + si * ar


@compile_kernel
def _accumulate(source: np.ndarray, plane_factors: np.ndarray, factors: np.ndarray, add: bool, out: np.ndarray) -> None:
    """Write or `add` the source times a factor for each plane and one for each element of a row."""
    for c in range(len(plane_factors)):
        for i in range(source.shape[1]):
            row, target, plane_factor = source[c, i], out[c, i], plane_factors[c]
            for k in range(len(factors)):
                target[k] = plane_factor * factors[k] * row[k] + (target[k] if add else np.float32(0))


@compile_kernel
def _add_over_r2(
    values: np.ndarray, x: np.ndarray, y: np.ndarray, z: np.ndarray, min_r2: float, out: np.ndarray
) -> None:
    zero, floor = np.float32(0), np.float32(min_r2)
    for i in range(len(x)):
        for j in range(len(y)):
            transverse2, row, source = x[i] ** 2 + y[j] ** 2, out[i, j], values[i, j]
            for k in range(len(z)):
                r2 = transverse2 + z[k] ** 2
                row[k] += source[k] / r2 if r2 > floor else zero
