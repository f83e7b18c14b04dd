"""Dask arrays as inputs: computing a part of one, and finding the Zarr arrays that it is computed from.

`label_source` adds a key to an array's graph, which holds the Zarr array that it reads. No task depends on that key,
so every derived array inherits it, and `compute` and `persist` drop it.
"""

import sys
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
import zarr
from zarr.storage import LocalStore

if TYPE_CHECKING:  # slow to import
    import dask.array as da

_LABEL_PREFIX = "largerecon-source-"


def compute_array(array: "np.ndarray | da.Array") -> np.ndarray:
    """The values of a NumPy or Dask array, computed in this thread unless they are persisted on a cluster."""
    if not hasattr(array, "compute"):
        return array
    distributed = sys.modules.get("distributed")  # a future cannot exist before this import
    futures = distributed.futures_of(array) if distributed else []
    return array.compute(scheduler=futures[0].client if futures else "synchronous")


def label_source(values: "da.Array", source: zarr.Array) -> "da.Array":
    """`values`, with the record that they are the whole of `source`."""
    import dask.array as da
    from dask.highlevelgraph import HighLevelGraph

    key = _LABEL_PREFIX + values.name
    graph = HighLevelGraph.merge(values.dask, HighLevelGraph.from_collections(key, {key: source}))
    return da.Array(graph, values.name, values.chunks, meta=values)


def find_sources(values: object) -> dict[str, zarr.Array]:
    """The local Zarr arrays that a DataArray or a Dask array is computed from.

    A source's key is the name of the Dask array that equals it, if there is one.
    """
    if isinstance(values, xr.DataArray) and values.chunks:
        values = values.data
    layers = getattr(getattr(values, "dask", None), "layers", {})
    labels = {key.removeprefix(_LABEL_PREFIX): layers[key][key] for key in layers if key.startswith(_LABEL_PREFIX)}
    return _find_unlabelled_sources(values) | labels


def _find_unlabelled_sources(values: object) -> dict[str, zarr.Array]:
    """`find_sources` for arrays that `open_run` did not open, such as those of `xarray.open_zarr`.

    xarray records no source on a Zarr variable, so this function alone reads private names of Dask and xarray. If they
    change, it finds nothing, and such an array is treated as one that has no store.
    """
    if isinstance(values, xr.DataArray):  # opened with chunks=None, where `data` would load it
        candidates: dict[str, Any] = {"": getattr(values.variable, "_data", None)}
    else:
        layers = getattr(getattr(values, "dask", None), "layers", {})
        candidates = {key: layers[key].get(key) for key in layers if key.startswith("original-")}
    sources = {}
    for key, candidate in candidates.items():
        while hasattr(candidate, "array"):  # xarray's lazy indexing adapters
            candidate = candidate.array
        array = candidate.get_array() if hasattr(candidate, "get_array") else candidate
        if isinstance(array, zarr.Array) and isinstance(array.store, LocalStore):
            # With any other name, an adapter may have sliced or reordered the values.
            sources[key.replace("original-open_dataset-", "open_dataset-")] = array
    return sources
