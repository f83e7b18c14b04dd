"""Removing the subhalos of a halo table."""

from functools import partial

import numpy as np

from largerecon.tables.naming import Names, match_labels
from largerecon.tables.table import Table, filter_rows

# Each marker column, and the values that it may have for hosts. AHF writes 0 where its IDs do not start at 0.
_HOST_VALUES = {"pid": (-1,), "upid": (-1,), "hosthalo": (-1, 0)}
_GALAXY_COLUMNS = ("sm", "obs_sm", "stellar_mass", "gal_type", "galaxy_id")


def _is_host(host_value: int, markers: np.ndarray) -> np.ndarray:
    return (markers.astype(f"i{markers.itemsize}") if markers.dtype.kind == "u" else markers) == host_value


def select_hosts(table: Table, position_names: Names, is_simulation_format: bool) -> Table:
    """The rows of host halos. A table of galaxies keeps its satellites; a halo finder's may list stellar masses."""
    if not is_simulation_format and any(match_labels(table.dtypes, name) for name in _GALAXY_COLUMNS):
        return table
    prefix = "halo_" if position_names[0].lower().startswith("halo_") else ""  # as in Halotools
    for marker, host_values in _HOST_VALUES.items():
        for name in match_labels(table.dtypes, prefix + marker):
            for host_value in host_values if table.dtypes[name].kind in "fiu" else ():
                hosts = filter_rows(table, name, partial(_is_host, host_value))
                if hosts.length:  # a column that marks no host has another meaning, such as a particle ID
                    return hosts
    return table
