"""`write_multipoles`."""

import os
from pathlib import Path

import h5py
import numpy as np
import xarray as xr

from largerecon import __version__
from largerecon.engine.store.files import replace_file
from largerecon.errors import InputError, parse_choice, resolve_path
from largerecon.stats.exchange.hdf5_tree import Node, write_node
from largerecon.stats.multipoles.covariance import add_covariance
from largerecon.stats.multipoles.measurement import get_covariance, get_statistic
from largerecon.stats.multipoles.window_matrix import add_window_matrix

VERSION_KEY = "largerecon_version"
TYPES = {"power": "mesh2_spectrum_pole", "xi": "mesh2_correlation_pole"}


def write_multipoles(
    measurement: xr.Dataset, path: str | os.PathLike, content: str = "likelihood", overwrite: bool = False
) -> None:
    """Write an HDF5 file that `lsstypes.read` and `read_multipoles` open.

    content: "observable", "window", "covariance", or "likelihood" for all three. A window matrix or a covariance that
        the measurement lacks is computed.
    overwrite: replace a file that this function wrote.
    """
    builders = {"observable": _build_observable, "window": _build_window, "covariance": _build_covariance}
    content, path = parse_choice("content", content, [*builders, "likelihood"]), resolve_path(path)
    parse_choice("the suffix of path", path.suffix, (".h5", ".hdf5"))
    check_multipoles_path(path, overwrite)
    get_statistic(measurement)  # which refuses anything else
    measurement = measurement.compute()
    if content == "likelihood":
        node = {"name": "gaussian_likelihood"} | {name: build(measurement) for name, build in builders.items()}
    else:
        node = builders[content](measurement)
    with replace_file(path.resolve()) as temporary_path, h5py.File(temporary_path, "w") as file:
        write_node(file, node)
        file.attrs[VERSION_KEY] = __version__


def check_multipoles_path(path: Path, overwrite: bool) -> None:
    if not path.parent.is_dir():
        raise InputError(f"the directory of {path} does not exist")
    if not path.exists():
        return
    is_own = False
    if h5py.is_hdf5(path):
        with h5py.File(path) as file:
            is_own = VERSION_KEY in file.attrs and "name" in file
    if not is_own:
        raise InputError(
            f"{path} is not multipoles that largerecon wrote, so it is never replaced: choose another path"
        )
    if not overwrite:
        raise InputError(f"{path} exists: choose another path, or replace it with overwrite=True (--overwrite)")


def _build_poles(statistic: str, axis: str, coordinates: np.ndarray, edges: np.ndarray, poles: dict[int, Node]) -> Node:
    """Each pole has its `value`, and any of the other arrays whose defaults are here."""
    ones, tree = np.ones(len(coordinates)), {"name": f"{TYPES[statistic]}s", "labels_names": "ells"}
    defaults = {"value": ones, "num_shotnoise": 0 * ones, "norm": ones, "nmodes": np.diff(edges**3)[:, 0]}
    layout: Node = {"name": TYPES[statistic], "values_names": list(defaults), "coords_names": [axis]}
    layout |= {axis: coordinates, f"{axis}_edges": edges}
    leaves = {str(ell): defaults | arrays | layout | {"meta": {"ell": ell}} for ell, arrays in poles.items()}
    return tree | {"labels_values": list(leaves)} | leaves


def _build_observable(measurement: xr.Dataset) -> Node:
    statistic, axis = get_statistic(measurement)
    norm, poles = np.full(measurement.sizes[axis], measurement.attrs.get("norm", 1.0)), {}
    for ell in measurement["ell"].data.tolist():
        shot_noise = measurement.attrs.get("shot_noise", 0.0) * (ell == 0 and statistic == "power")
        poles[ell] = {
            "value": measurement[statistic].sel(ell=ell).data,
            "norm": norm,
            "num_shotnoise": shot_noise * norm,
        }
        poles[ell] |= {"nmodes": measurement.modes.data} if "modes" in measurement else {}
    edges = np.column_stack([measurement[f"{axis}_low"], measurement[f"{axis}_high"]])
    coordinates = measurement.get("k_mean", measurement[axis]).data
    return _build_poles(statistic, axis, coordinates, edges, poles) | {"attrs": measurement.attrs}


def _build_window(measurement: xr.Dataset) -> Node:
    measurement = add_window_matrix(measurement)
    matrix = measurement.window_matrix.transpose("ell", get_statistic(measurement)[1], "ell_theory", "k_theory").data
    k, ells = measurement.k_theory.data, measurement.ell_theory.data.tolist()
    edges = k[:, None] + np.gradient(k)[:, None] * [-0.5, 0.5]
    return {
        "name": "window_matrix",
        "value": matrix.reshape(-1, len(ells) * len(k)),
        "observable": _build_observable(measurement),
        "theory": _build_poles("power", "k", k, edges, {ell: {"value": 0 * k} for ell in ells}),
    }


def _build_covariance(measurement: xr.Dataset) -> Node:
    measurement = measurement if "covariance" in measurement else add_covariance(measurement)
    attrs = {"nobs": measurement.nmocks} if "nmocks" in measurement.attrs else {}
    observable = _build_observable(measurement)
    return {"name": "covariance_matrix", "value": get_covariance(measurement), "observable": observable, "attrs": attrs}
