"""An FKP weight that depends on redshift in the data and not in the randoms, as after new redshifts are assigned.

The product of a wrong n(z) and such weights can be within cosmic variance of the data's. Counts alone cannot be
compared, because valid randoms may carry n(z) in another weight. The column WEIGHT_FKP itself is therefore tested.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from largerecon.catalog import Catalog
from largerecon.catalog.summary import Summary
from largerecon.errors import InputError
from largerecon.tables.source import wrap_read_errors
from largerecon.tables.table import SAMPLE_ROWS
from largerecon.tables.transforms import SkyFormula

BIN_COUNT, MIN_ROW_COUNT = 8, 200
MIN_RELATIVE_SCATTER = 0.02  # a constant column says nothing: another weight may include the FKP factor
MIN_EXPLAINED_VARIANCE, MAX_EXPLAINED_RATIO = 0.5, 0.1


def _read_fkp_sample(catalog: Catalog) -> np.ndarray | None:
    """The redshifts and WEIGHT_FKP in the first rows of the catalogue's first file, if it uses both: (2, n)."""
    transforms, table = catalog.files[0].transforms, catalog.files[0].source.table
    position, names = transforms["position"], transforms["weight"].names if "weight" in transforms else ()
    name = next((name for name in names if name.upper() == "WEIGHT_FKP"), None)
    if name is None or not isinstance(position.formula, SkyFormula):
        return None
    try:
        with wrap_read_errors(catalog.files[0].path):
            columns = table.read([position.names[2], name], slice(SAMPLE_ROWS))
    except InputError:  # a catalogue in memory outlives its file
        return None
    sample = np.array([columns[position.names[2]] * position.formula.scales[2], columns[name]])
    return sample[:, np.isfinite(sample).all(0) & (sample > 0).all(0)]


def _compute_explained_variance(redshift: np.ndarray, weight: np.ndarray) -> float:
    """The fraction of the weights' variance that lies between bins of redshift. It is NaN where it cannot be told."""
    if len(weight) < MIN_ROW_COUNT or weight.std() < MIN_RELATIVE_SCATTER * weight.mean():
        return np.nan
    binned = weight[np.argsort(redshift)[: len(weight) // BIN_COUNT * BIN_COUNT]].reshape(BIN_COUNT, -1)
    return float(binned.mean(1).var() / weight.var())


def find_fkp_mismatches(
    catalogs: Sequence[Catalog], summaries: Sequence[Summary], names: Sequence[str]
) -> Iterator[str]:
    """`catalogs` are the data and the randoms."""
    if not all(catalog.files and catalog.weight is not None for catalog in catalogs):
        return
    # Reading text again takes 20 ms a file, so the total weights, which are in memory, are screened first.
    data, randoms = (
        _compute_explained_variance(np.square(summary.sample.position).sum(0), summary.sample.weight)
        for summary in summaries
    )
    if not randoms < MAX_EXPLAINED_RATIO * data:
        return
    samples = [sample for sample in map(_read_fkp_sample, catalogs) if sample is not None and sample.size]
    if len(samples) < 2:
        return
    # The first rows of a sorted file span a part of the range, so both are limited to the range that they share.
    ranges = np.array([np.quantile(sample[0], [0.01, 0.99]) for sample in samples])
    low, high = ranges[:, 0].max(), ranges[:, 1].min()
    data, randoms = (_compute_explained_variance(*s[:, (s[0] >= low) & (s[0] <= high)]) for s in samples)
    if data > MIN_EXPLAINED_VARIANCE and randoms < MAX_EXPLAINED_RATIO * data:
        yield (
            f"{names[1]} have a WEIGHT_FKP that does not follow their redshift, which explains {randoms:.0%} of its "
            f"variance, and {data:.0%} in {names[0]}: check that the randoms have the data's n(z), and compute "
            "WEIGHT_FKP after their redshifts are assigned"
        )
