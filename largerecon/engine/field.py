"""`Field`: a real mesh with operations on the whole of it, wherever its blocks are and whoever computes them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any, Self

import numpy as np

from largerecon.backends.base import Backend
from largerecon.engine.computation import Allocation, Computation
from largerecon.engine.store import Array, is_lazy_array, read_block, write_block
from largerecon.engine.transforms import Exchange, ModeFunction, ReadSlab, SlabTask, Transform, WorkspaceExchange
from largerecon.grid import Block, Grid, Shape
from largerecon.modes import GRADIENT, VALUE, Derivatives, Factor, Modes

Pointwise = Callable[..., np.ndarray]  # branch-free arithmetic on the values of several fields at the same nodes
MAX_POINTWISE_VOXELS = 2**19


@dataclass(frozen=True, eq=False)
class Field:
    """A scalar or vector field of a computation. Its `array` is valid for as long as the Field is referred to."""

    computation: Computation
    allocation: Allocation
    mean_square: float = 0.0  # of a painted field
    max_abs_values: tuple[float, ...] = ()  # of each component of a filtered field; zeros in a dry run

    @classmethod
    def wrap(cls, computation: Computation, array: Array) -> Self:
        """An input, which is only read."""
        return cls(computation, Allocation(array))

    @classmethod
    def allocate(cls, computation: Computation, name: str, leading_shape: Shape = ()) -> Self:
        """A field for a stage to write. It is a result if `name` is among the computation's outputs."""
        shape, chunks = (*leading_shape, *computation.grid.shape), (*(1 for _ in leading_shape), *computation.chunks)
        return cls(computation, computation.allocate(name, shape, chunks))

    @property
    def array(self) -> Array:
        return self.allocation.array

    @property
    def grid(self) -> Grid:
        return self.computation.grid

    def filter(self, factor: Factor, kmax: float = math.inf) -> "FilteredField":
        """This field times `factor` in k-space, without the modes that have a component above `kmax`."""
        return FilteredField(self, (factor,), kmax)

    def evaluate(self, name: str) -> Self:
        """As `FilteredField.evaluate`: a Field is evaluated already."""
        return self


@dataclass(frozen=True)
class FilteredField:
    """Factors in k-space that are yet to be applied, so that any number of them take one transform."""

    source: Field
    factors: tuple[Factor, ...]
    kmax: float

    def filter(self, factor: Factor, kmax: float = math.inf) -> "FilteredField":
        return FilteredField(self.source, (*self.factors, factor), min(self.kmax, kmax))

    def evaluate(self, name: str) -> Field:
        return self._differentiate(name, VALUE, ())

    def compute_gradient(self, name: str) -> Field:
        return self._differentiate(name, GRADIENT, (3,))

    def add_radial_derivative(self, name: str, scale: float, terms: Sequence[tuple[float, Field]]) -> Field:
        """`scale` × r̂ᵢr̂ⱼ ∂ᵢ∂ⱼ of this field, about an observer at zero, plus each term's weight × its field."""
        arrays = [(weight, field.array) for weight, field in terms]
        transform = replace(self._make_transform((0, 1, 2)), slab_bytes=8, held_order_count=3)
        return self._transform(name, transform, (), lambda out: partial(_write_radial_sum, scale, arrays, out))[0]

    def _make_transform(self, x_orders: tuple[int, ...]) -> Transform:
        return Transform(self.source.computation.backend, self.source.grid, self.kmax, x_orders)

    def _differentiate(self, name: str, derivatives: Derivatives, leading_shape: Shape) -> Field:
        transform = self._make_transform(tuple(sorted({orders[0] for orders in derivatives})))
        field, maxima = self._transform(
            name, transform, leading_shape, lambda out: partial(_write_derivatives, derivatives, out)
        )
        return replace(field, max_abs_values=tuple(np.max([[0.0] * len(derivatives), *maxima], 0).tolist()))

    def _transform(
        self, name: str, transform: Transform, leading_shape: Shape, make_task: Callable[[Array], SlabTask]
    ) -> tuple[Field, list[Any]]:
        """The field that the last pass writes, and the results of its tasks."""
        computation, factor = self.source.computation, partial(_multiply_factors, self.factors)
        name, outputs = computation.name_step(name), list[Field]()

        def run_passes() -> list[Any]:
            exchange = _start_transform(name, transform, [self.source])
            exchange.map_pencils(partial(transform.filter_pencil, factor))
            outputs.append(Field.allocate(computation, name, leading_shape))  # only now, which lowers the peak
            return exchange.map_slabs(make_task(outputs[0].array))

        results = computation.run_step(name, run_passes)
        return outputs[0] if outputs else Field.allocate(computation, name, leading_shape), results


def sum_modes(name: str, function: ModeFunction, fields: Sequence[Field], kmax: float = math.inf) -> np.ndarray:
    """The sum of `function(modes, *spectra)` over boxes of the modes with kz ≥ 0. Spectra are unnormalised sums."""
    return _sum_spectra(name, function, fields, kmax, radial_order=0)


def sum_radial_modes(name: str, function: ModeFunction, field: Field, order: int, kmax: float) -> np.ndarray:
    """`sum_modes` of two spectra: that of (k̂·r̂)ⁿ × the field, for an even n and an observer at zero, and its own."""
    return _sum_spectra(name, partial(_sum_radial_terms, function), [field], kmax, order)


def _sum_spectra(
    name: str, function: ModeFunction, fields: Sequence[Field], kmax: float, radial_order: int
) -> np.ndarray:
    computation = fields[0].computation
    transform = Transform(computation.backend, computation.grid, kmax, radial_order=radial_order)
    exchange = _start_transform(computation.name_step(name), transform, fields)
    return np.sum(exchange.map_pencils(partial(transform.sum_pencil, function)), 0)


def _sum_radial_terms(function: ModeFunction, modes: Modes, spectrum: np.ndarray, *terms: np.ndarray) -> np.ndarray:
    moment = terms[-1]
    for term in terms[-2::-1]:
        moment *= modes.k[0]
        moment += term
    moment *= modes.inverse_k2 ** (len(terms) // 2)
    return function(modes, moment, spectrum)


def coarsen_field(name: str, field: Field, factor: int) -> np.ndarray:
    """The sums over cubes of `factor` nodes a side, in memory. Those at the far faces may be incomplete."""
    computation, shape = field.computation, field.grid.shape
    unit = (*computation.chunks[:2], shape[2]) if is_lazy_array(field.array) else (1, *shape[1:])
    stage = computation.engine.plan_stage(
        computation.name_step(name), shape, unit, lambda block_shape: 8 * math.prod(block_shape), max_voxels=2**22
    )
    result = np.zeros([-(-n // factor) for n in shape])
    for slices, sums in computation.run_stage(stage, partial(_coarsen_block, field.array, factor), resumable=False):
        result[slices] += sums
    return result


def _coarsen_block(array: Array, factor: int, block: Block) -> tuple[tuple[slice, ...], np.ndarray]:
    sums, slices = read_block(array, block), []
    for axis, (lo, hi) in enumerate(zip(block.lo, block.hi, strict=True)):
        slices.append(slice(lo // factor, -(-hi // factor)))
        sums = np.add.reduceat(sums, np.maximum(np.r_[slices[axis]] * factor - lo, 0), axis)
    return tuple(slices), sums


def combine_fields(name: str, function: Pointwise, *fields: Field) -> Field:
    """`function` of the fields, node by node."""
    return combine_and_sum(name, function, (), *fields)[0]


def combine_and_sum(
    name: str, function: Pointwise, summands: Sequence[Pointwise], *fields: Field
) -> tuple[Field, list[float]]:
    """`combine_fields`, and in the same pass the sum over the nodes of each of the functions `summands`."""
    computation = fields[0].computation
    name = computation.name_step(name)
    result = Field.allocate(computation, name)
    return result, _map_nodes(name, function, summands, fields, result.array)


def sum_nodes(name: str, summand: Pointwise, *fields: Field) -> float:
    return _map_nodes(fields[0].computation.name_step(name), None, [summand], fields, None)[0]


def _map_nodes(
    name: str, function: Pointwise | None, summands: Sequence[Pointwise], fields: Sequence[Field], out: Array | None
) -> list[float]:
    computation, inputs = fields[0].computation, [field.array for field in fields]
    shape, node_bytes = computation.grid.shape, 4 * sum(is_lazy_array(x) for x in (*inputs, out) if x is not None)
    unit = (*computation.chunks[:2], shape[2]) if node_bytes else (1, *shape[1:])
    stage = computation.engine.plan_stage(
        name, shape, unit, lambda block_shape: node_bytes * math.prod(block_shape), max_voxels=MAX_POINTWISE_VOXELS
    )
    task = partial(_evaluate_block, computation.backend, function, summands, inputs, out)
    return np.sum([[0.0] * len(summands), *computation.run_stage(stage, task, resumable=out is not None)], 0).tolist()


def _evaluate_block(
    backend: Backend,
    function: Pointwise | None,
    summands: Sequence[Pointwise],
    inputs: Sequence[Array],
    out: Array | None,
    block: Block,
) -> list[float]:
    values = [read_block(array, block) for array in inputs]
    parts = [(planes, [value[planes] for value in values]) for planes in backend.split_pointwise(block.shape)]
    if function is not None and out is not None:
        with write_block(out, block) as result:
            for planes, arguments in parts:
                result[planes] = function(*arguments)
    return [sum(float(summand(*arguments).sum()) for _, arguments in parts) for summand in summands]


def _start_transform(name: str, transform: Transform, fields: Sequence[Field]) -> Exchange:
    """Spectra stay in the memory of MPI ranks where those can hold them, and otherwise in the computation's arrays."""
    computation = fields[0].computation
    exchange: Exchange = WorkspaceExchange(computation, name, transform)
    if computation.engine.communicator is not None:
        from largerecon.engine.transposing import RankExchange  # which needs the mpi extra

        in_ranks = RankExchange(computation, name, transform, len(fields))
        if in_ranks.stage.memory <= computation.engine.memory:
            exchange = in_ranks
    exchange.transform_slabs([field.array for field in fields])
    return exchange


def _multiply_factors(factors: Sequence[Factor], modes: Modes) -> np.ndarray:
    return math.prod((factor(modes) for factor in factors[1:]), start=factors[0](modes))


def _write_derivatives(
    derivatives: Derivatives, out: Array, transform: Transform, block: Block, read_slab: ReadSlab
) -> list[float]:
    """Write each derivative to its component of `out`. Returns their largest magnitudes."""
    planes, maxima = transform.plan_planes(), []
    components = zip(derivatives, out if len(derivatives) > 1 else [out], strict=True)
    for x_order, group in groupby(components, key=lambda item: item[0][0]):
        spectrum = read_slab(x_order)
        for orders, component in group:
            with write_block(component, block) as values:
                maxima.append(planes.backward(spectrum, values, orders[1:]))
            del values
        del spectrum  # the plan allows for one slab of each kind at a time
    return maxima


def _write_radial_sum(
    scale: float,
    terms: Sequence[tuple[float, Array]],
    out: Array,
    transform: Transform,
    block: Block,
    read_slab: ReadSlab,
) -> None:
    backend, grid = transform.backend, transform.grid
    with write_block(out, block) as result:
        for index, (weight, array) in enumerate(terms):
            values = read_block(array, block)
            for planes in backend.split_pointwise(block.shape):
                if index:
                    result[planes] += np.float32(weight) * values[planes]
                else:
                    np.multiply(values[planes], np.float32(weight), out=result[planes])
            del values
        spectra = [read_slab(order) for order in transform.x_orders]
        transform.plan_planes().add_radial_derivative(spectra, grid.get_block_coordinates(block), scale, result)
