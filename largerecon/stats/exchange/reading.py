"""`read_multipoles`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from largerecon.errors import InputError, parse_integer, resolve_path
from largerecon.stats.exchange.hdf5_tree import Node, read_node
from largerecon.stats.exchange.lsstypes_poles import parse_poles
from largerecon.stats.exchange.poles import Poles
from largerecon.stats.exchange.text import read_text_poles
from largerecon.stats.multipoles import measurement as layout
from largerecon.stats.multipoles.window_matrix import add_window_matrix

FilePath = str | os.PathLike


def read_multipoles(
    path: FilePath,
    *,
    window: FilePath | None = None,
    covariance: FilePath | ArrayLike | None = None,
    nmocks: int | None = None,
    edges: ArrayLike | None = None,
) -> xr.Dataset:
    """A measurement for `fit_bao`, from an HDF5 file of lsstypes or a text file of pypower or pycorr.

    The result has the even multipoles and the edges that all of the files share.

    path: multipoles, pair counts in s and μ, or a likelihood, which has its own window and covariance.
    window: a window matrix of lsstypes.
    covariance: one of lsstypes; or a plain matrix over the result's bins, as in `make_multipoles`.
    nmocks: the number of mocks behind the covariance, if its file does not say.
    edges: wider bins, whose edges are among those of the files.
    """
    poles, nodes = _read_parts(resolve_path(path))
    for role, source in (("window", window), ("covariance", covariance)):
        if isinstance(source, str | os.PathLike):
            nodes[role] = _read_matrix(resolve_path(source), role)
    with _name_errors(resolve_path(path)):
        layouts = {role: parse_poles(node["observable"]) for role, node in nodes.items()}
        ells, bin_edges = _find_shared_bins([poles, *layouts.values()], edges)
        result = _rebin_poles(poles, ells, bin_edges)
        matrices = {role: item.compute_rebinning(ells, bin_edges) for role, item in layouts.items()}
        if "window" in nodes:
            matrix = matrices["window"] @ np.nan_to_num(np.real(nodes["window"]["value"]))
            result = _assign_window_matrix(result, parse_poles(nodes["window"]["theory"]), matrix)
    if covariance is None or isinstance(covariance, str | os.PathLike):
        if "covariance" not in nodes:
            if nmocks is not None:
                raise InputError("nmocks describes a covariance: give that too")
            return result
        matrix = (
            matrices["covariance"] @ np.nan_to_num(np.real(nodes["covariance"]["value"])) @ matrices["covariance"].T
        )
        nmocks = nodes["covariance"]["attrs"].get("nobs") if nmocks is None else nmocks
    else:
        matrix = layout.parse_covariance(covariance, len(layout.get_vector(result)))
    return layout.assign_covariance(
        result, matrix, None if nmocks is None else parse_integer("nmocks", nmocks, minimum=2)
    )


@contextmanager
def _name_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (LookupError, OSError, TypeError, ValueError) as error:
        raise InputError(f"{path}: cannot be read as multipoles of lsstypes, pypower or pycorr: {error!r}") from error


def _read_tree(path: Path) -> Node:
    with h5py.File(path) as file:
        return read_node(file)


def _read_parts(path: Path) -> tuple[Poles, dict[str, Node]]:
    """The multipoles, and the window and the covariance of a likelihood."""
    with _name_errors(path):
        if not h5py.is_hdf5(path):
            return read_text_poles(path), {}
        tree = _read_tree(path)
        if "covariance" not in tree:
            return parse_poles(tree), {}
        return parse_poles(tree["observable"]), {role: tree[role] for role in ("window", "covariance")}


def _read_matrix(path: Path, role: str) -> Node:
    with _name_errors(path):
        node = _read_tree(path)
        node = node.get(role, node)
        if not node["name"].startswith(role):
            raise InputError(f"holds a {node['name']}, and was given as {role}")
        return node


def _find_shared_bins(layouts: list[Poles], edges: ArrayLike | None) -> tuple[list[int], np.ndarray]:
    ells = sorted(ell for ell in set.intersection(*(set(item.by_ell) for item in layouts)) if ell % 2 == 0)
    if not ells or len({item.statistic for item in layouts}) > 1:
        raise InputError("its window and covariance must be of the same statistic, with an even multipole in common")
    if edges is not None:
        return ells, layout.parse_rising("edges", edges)
    shared = reduce(np.intersect1d, (item.list_edges(ell) for item in layouts for ell in ells))
    if len(shared) < 2:
        raise InputError("has no bin in common with its window and covariance")
    return ells, shared


def _rebin_poles(poles: Poles, ells: list[int], edges: np.ndarray) -> xr.Dataset:
    """A bin that has no modes, or that holds one with no value, is NaN."""
    matrix = poles.compute_rebinning(ells, edges)

    def rebin(values: np.ndarray) -> np.ndarray:
        is_valid = matrix.any(1) & (matrix @ np.isnan(values) == 0)
        return np.where(is_valid, matrix @ np.nan_to_num(values), np.nan).reshape(len(ells), -1).T

    result = layout.build_measurement(poles.statistic, rebin(poles.concatenate("values")), edges, ells)
    if poles.statistic == "power":
        modes = (matrix[: len(edges) - 1] > 0) @ poles.concatenate("weights")
        result = result.assign(modes=("k", modes), k_mean=("k", rebin(poles.concatenate("mean"))[:, 0]))
    return result.assign_attrs(poles.attrs)


def _assign_window_matrix(measurement: xr.Dataset, theory: Poles, matrix: np.ndarray) -> xr.Dataset:
    ells, first = list(theory.by_ell), next(iter(theory.by_ell.values()))
    if not all(np.array_equal(pole.low, first.low) for pole in theory.by_ell.values()):
        raise InputError("its window's theory must have the same bins for each multipole")
    if theory.statistic == "power":
        k: Any = np.where(first.mean > 0, first.mean, (first.low + first.high) / 2)
        return layout.assign_window_matrix(measurement, k, ells, matrix)
    shells = layout.build_measurement("xi", np.zeros((len(first.low), len(ells))), theory.list_edges(ells[0]), ells)
    transform = add_window_matrix(shells).window_matrix
    matrix = matrix @ transform.data.reshape(matrix.shape[1], -1)
    return layout.assign_window_matrix(measurement, transform.k_theory.data, transform.ell_theory.data, matrix)
