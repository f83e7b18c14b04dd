"""A selection function that is estimated from a real survey's randoms."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.ndimage import uniform_filter

from largerecon.catalog import Catalog
from largerecon.errors import InputError, parse_range
from largerecon.mocks.cutsky.footprint import Footprint, SkyRectangle
from largerecon.mocks.cutsky.radial import create_radial_density
from largerecon.mocks.cutsky.selection import FkpFunction, SkySelection, SkyTable, compute_fkp_weight
from largerecon.tables.columns import load_columns, split_rows
from largerecon.tables.sky import Distances
from largerecon.tables.source import wrap_read_errors
from largerecon.tables.transforms import SkyFormula

MIN_ROWS, MAX_ROWS = 1000, 2**23  # of the sample
ROWS_PER_PIXEL = 16  # so that a pixel inside the footprint is empty with a probability of 1e-7
MAX_PIXELS = 2**25
SMOOTHING_PIXELS = 8  # pixels on a side of the window that smooths the completeness, whose shot noise is then 3%
ROWS_PER_SHELL, MAX_SHELLS = 1000, 100
COMPLETE_QUANTILE = 0.95  # the angular density that counts as a completeness of 1
OPTIONAL_COLUMNS = ("NX", "NZ", "WEIGHT_FKP")


def estimate_selection(
    randoms: Catalog, nz: Any, zrange: Any, density: float | None, p0: float | None, distances: Distances
) -> SkySelection:
    """The product of an angular and a radial selection that matches `randoms`. `nz` and `p0` replace theirs."""
    sample = _read_sample(randoms, zrange, distances)
    z, shells = sample["Z"], _Shells.create(sample["Z"])
    if "NX" in sample:  # it has no shot noise, and DESI's randoms are uniform whatever the completeness
        footprint, mean_completeness = _estimate_footprint(sample, shells.normalize(sample["NX"]), is_density=True)
        densities = shells.compute_means(sample["NX"]) / mean_completeness
    else:
        footprint, _ = _estimate_footprint(sample, shells.normalize(sample["weight"]), is_density=False)
        volumes = np.diff(distances.compute_distance(shells.edges) ** 3)
        densities = shells.compute_means(sample["NZ"]) if "NZ" in sample else shells.counts / volumes
        if nz is None and density is None and "NZ" not in sample:
            raise InputError(
                "the randoms have no column NX or NZ, so the data's density is unknown: give density or nz"
            )
    radial = create_radial_density(
        shells.build_table(densities) if nz is None else nz, (z.min(), z.max()), density, distances
    )
    fkp_weight = _estimate_fkp_weight(sample, shells) if p0 is None else partial(compute_fkp_weight, p0)
    return SkySelection(footprint, radial, fkp_weight)


def _read_sample(randoms: Catalog, zrange: Any, distances: Distances) -> SkyTable:
    """RA, DEC, Z, the total weight and any `OPTIONAL_COLUMNS`, of at most about `MAX_ROWS` rows."""
    if randoms.boxsize is not None:
        raise InputError("randoms must be a survey's, with the observer at zero, and these have a boxsize")
    formula = randoms.files[0].transforms["position"].formula if randoms.files else None
    to_sky = (formula.distances if isinstance(formula, SkyFormula) else distances).to_sky
    low, high = (0, np.inf) if zrange is None else parse_range("zrange", zrange)
    columns = {"position": randoms.position, "weight": randoms.weight, "row": randoms.row}
    rng, batches = np.random.default_rng(0), []
    for rows in split_rows(len(randoms)):
        loaded = load_columns({name: column for name, column in columns.items() if column is not None}, rows)
        batch = dict(zip(("RA", "DEC", "Z"), to_sky(loaded["position"]).T, strict=True))
        batch["weight"] = loaded.get("weight", np.ones(len(batch["Z"])))
        batch |= _read_optional_columns(randoms, loaded.get("row", np.arange(rows.start, rows.stop)))
        if invalid := [name for name, column in batch.items() if not np.isfinite(column).all()]:
            raise InputError(f"the randoms have NaN or infinite values of {invalid[0]}")
        keep = (batch["Z"] > low) & (batch["Z"] < high) & (batch["weight"] > 0)
        keep &= rng.random(len(keep)) < MAX_ROWS / len(randoms)
        batches.append({name: column[keep] for name, column in batch.items()})
    sample = {name: np.concatenate([batch.pop(name) for batch in batches]) for name in list(batches[0])}
    if len(sample["Z"]) < MIN_ROWS:
        raise InputError(
            f"a selection needs {MIN_ROWS} randoms with a positive weight in zrange, and there are {len(sample['Z'])}"
        )
    if not all(np.ptp(sample[name]) > 1e-6 for name in ("RA", "DEC", "Z")):
        raise InputError("the randoms must span a range in each of RA, DEC and Z")
    return sample


def _read_optional_columns(randoms: Catalog, rows: np.ndarray) -> SkyTable:
    """Those that all of the catalogue's files have. `rows` are numbered across the files."""
    labels = [{label.upper(): label for label in file.source.table.dtypes} for file in randoms.files]
    names = [name for name in OPTIONAL_COLUMNS if labels and all(name in file_labels for file_labels in labels)]
    columns = {name: np.empty(len(rows)) for name in names}
    for file, file_labels in zip(randoms.files, labels, strict=True):
        table, local_rows = file.source.table, rows - file.first_row
        inside = (local_rows >= 0) & (local_rows < table.length)
        if inside.any():
            span = slice(int(local_rows[inside].min()), int(local_rows[inside].max()) + 1)
            with wrap_read_errors(file.path):
                values = table.read([file_labels[name] for name in names], span)
            for name in names:
                columns[name][inside] = values[file_labels[name]][local_rows[inside] - span.start]
    return columns


@dataclass(frozen=True)
class _Shells:
    """Redshift bins of equal counts, and the bin of each row."""

    edges: np.ndarray
    indices: np.ndarray
    counts: np.ndarray

    @classmethod
    def create(cls, z: np.ndarray) -> "_Shells":
        shell_count = min(len(z) // ROWS_PER_SHELL, MAX_SHELLS)
        edges = np.unique(np.quantile(z, np.linspace(0, 1, shell_count + 1), method="nearest"))
        indices = np.searchsorted(edges[1:-1], z, "right")
        return cls(edges, indices, np.bincount(indices))

    def compute_means(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.indices, values) / self.counts

    def normalize(self, values: np.ndarray) -> np.ndarray:
        """`values` without their trend in redshift."""
        means = self.compute_means(values)[self.indices]
        return np.divide(values, means, out=np.ones(len(values)), where=means > 0)

    def build_table(self, values: np.ndarray) -> np.ndarray:
        """Rows of z and a value, at the bins' centres and at both ends."""
        centres = (self.edges[1:] + self.edges[:-1]) / 2
        return np.c_[np.r_[self.edges[0], centres, self.edges[-1]], np.pad(values, 1, "edge")]


def _estimate_fkp_weight(sample: SkyTable, shells: _Shells) -> FkpFunction:
    """The formula with the file's own P₀ where that can be recovered, and otherwise the mean weight at each z."""
    density, weight = sample.get("NX", sample.get("NZ")), sample.get("WEIGHT_FKP")
    if density is not None and weight is not None and (valid := (density > 0) & (weight > 0)).any():
        p0 = np.median((1 / weight[valid] - 1) / density[valid])
        return partial(compute_fkp_weight, max(float(p0), 0.0))
    table = shells.build_table(shells.compute_means(sample["weight"]))
    return lambda z, density: np.interp(z, *table.T)


def _find_bounds(ra: np.ndarray, dec: np.ndarray) -> SkyRectangle:
    """The RA interval is the complement of the widest gap."""
    ordered = np.sort(ra)
    gaps = np.diff(ordered, prepend=ordered[-1] - 360)
    return SkyRectangle(ordered[gaps.argmax()], 360 - gaps.max(), dec.min(), dec.max())


def _compute_pixels(bounds: SkyRectangle, shape: tuple[int, int], ra: np.ndarray, dec: np.ndarray) -> np.ndarray:
    """Flat indices of equal-area pixels, which are even in RA and in sin DEC."""
    low, high = bounds.sin_dec_range
    fractions = (ra - bounds.ra_min) % 360 / bounds.ra_width, (np.sin(np.radians(dec)) - low) / (high - low)
    indices = [(fraction * length).astype(np.intp) for fraction, length in zip(fractions, shape, strict=True)]
    return np.ravel_multi_index(indices, shape, mode="clip")


def _choose_map_shape(bounds: SkyRectangle, ra: np.ndarray, dec: np.ndarray) -> tuple[int, int]:
    """Nearly square pixels, of which those that are occupied hold `ROWS_PER_PIXEL` randoms on average."""
    aspect = bounds.ra_width * np.cos(np.radians(dec.mean())) / (bounds.dec_max - bounds.dec_min)
    occupied_fraction = 1.0
    for _ in range(4):  # the footprint's area depends on the pixels that measure it
        pixel_count = min(len(ra) / ROWS_PER_PIXEL / occupied_fraction, MAX_PIXELS)
        ra_count = int(np.clip(round((pixel_count * aspect) ** 0.5), 1, pixel_count))
        shape = ra_count, max(round(pixel_count / ra_count), 1)
        occupied_fraction = np.count_nonzero(np.bincount(_compute_pixels(bounds, shape, ra, dec))) / (
            shape[0] * shape[1]
        )
    return shape


def _estimate_footprint(sample: SkyTable, values: np.ndarray, is_density: bool) -> tuple[Footprint, float]:
    """The pixels that hold a random, and the randoms' mean completeness.

    The completeness is proportional to the local mean of `values` if `is_density`, and otherwise to their sum per area.
    """
    ra, dec = sample["RA"], sample["DEC"]
    bounds = _find_bounds(ra, dec)
    shape = _choose_map_shape(bounds, ra, dec)
    pixels = _compute_pixels(bounds, shape, ra, dec)
    counts, totals = (np.bincount(pixels, w, shape[0] * shape[1]).reshape(shape) for w in (None, values))
    if is_density:
        relative_density = totals / np.maximum(counts, 1)
    else:
        smooth = partial(uniform_filter, size=SMOOTHING_PIXELS, mode="constant")
        relative_density = (counts > 0) * smooth(totals) / np.maximum(smooth((counts > 0).astype(float)), 1e-6)
    maximum = np.quantile(relative_density[counts > 0], COMPLETE_QUANTILE)
    completeness = np.clip(relative_density / maximum, 0, 1).ravel()
    footprint = Footprint(bounds, lambda ra, dec: completeness[_compute_pixels(bounds, shape, ra, dec)])
    return footprint, float(completeness[pixels].mean())
