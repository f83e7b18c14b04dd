"""The wavevectors that a measurement's bins of k average over."""

from typing import NamedTuple

import numpy as np
import xarray as xr
from numpy.polynomial import legendre

from largerecon.grid import Grid, parse_direction
from largerecon.modes import Modes
from largerecon.stats.bessel import list_shell_nodes
from largerecon.stats.multipoles.measurement import get_edges

MAX_LISTED_MODES = 10**5  # of a box, beyond which they fill a shell evenly
BIN_WIDTH, MIN_FINE_VOLUME, MIN_BIN_MODES = 0.005, 1e9, 40  # in h/Mpc, (Mpc/h)³ and modes
K_NODES, MU_NODES = 6, 7


def choose_edges(grid: Grid, kmax: float) -> np.ndarray:
    """Even bins up to the Nyquist frequency at most. The first are merged until each has modes for a quadrupole."""
    width, edges = BIN_WIDTH * (1 if grid.volume >= MIN_FINE_VOLUME else 2), [0.0]
    kmax = min(kmax, np.pi / grid.cell.max())
    for edge in width * np.arange(1, int(kmax / width + 1e-6) + 1):
        if grid.volume * (edge**3 - edges[-1] ** 3) / (6 * np.pi**2) >= MIN_BIN_MODES:
            edges.append(edge)
    return np.array(edges if len(edges) > 1 else [0, kmax])


def compute_legendre(ells: np.ndarray, mu: np.ndarray) -> np.ndarray:
    """Lℓ(μ), along a new first axis."""
    return np.moveaxis(legendre.legvander(mu, int(max(ells)))[..., np.asarray(ells)], -1, 0)


def list_mu_nodes(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Values of μ above zero, and weights that average an even function."""
    nodes, weights = legendre.leggauss(2 * count)
    return nodes[count:], weights[count:]


class BinSamples(NamedTuple):
    """The weights of each bin sum to 1."""

    bin_index: np.ndarray
    k: np.ndarray
    mu: np.ndarray
    weight: np.ndarray


def list_bin_samples(measurement: xr.Dataset) -> BinSamples:
    """A periodic box's own modes at low k, where they are few and uneven, and otherwise quadrature nodes."""
    edges, parts, first_even = get_edges(measurement), list[tuple](), 0
    if "boxsize" in measurement.attrs and not np.array_equal(measurement.attrs["los"], "local"):
        boxsize = np.array(measurement.attrs["boxsize"])
        k_limit = 2 * np.pi * (MAX_LISTED_MODES / (2 * np.pi / 3 * boxsize.prod())) ** (1 / 3)
        first_even = max(int(np.searchsorted(edges, k_limit, "right")) - 1, 0)
        modes = Modes.from_grid(Grid.create(measurement.attrs["nmesh"], boxsize), min(k_limit, edges[first_even]))
        vector = np.stack(np.meshgrid(*map(modes.get_wavenumbers, range(3)), indexing="ij"), -1)
        k = np.sqrt(np.square(vector).sum(-1))
        index = np.searchsorted(edges, k, "right") - 1
        is_listed = (k > 0) & (index >= 0) & (index < first_even)
        k, index, copies = k[is_listed], index[is_listed], np.broadcast_to(modes.copies, k.shape)[is_listed]
        mu = vector[is_listed] @ parse_direction(measurement.attrs["los"]) / k
        parts.append((index, k, mu, copies / np.bincount(index, copies)[index]))
    (k, k_weight), (mu, mu_weight) = list_shell_nodes(edges[first_even:], K_NODES), list_mu_nodes(MU_NODES)
    index = np.arange(first_even, len(edges) - 1)[:, None, None]
    parts.append(tuple(map(np.ravel, np.broadcast_arrays(index, k[..., None], mu, k_weight[..., None] * mu_weight))))
    return BinSamples(*map(np.concatenate, zip(*parts, strict=True)))
