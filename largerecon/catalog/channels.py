"""Further weights with which to paint the shifted tracers. The shifts always come from the catalogue's own."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from largerecon.catalog.catalog import Catalog
from largerecon.engine.store.datasets import CHANNEL_PREFIX
from largerecon.tables.columns import Column


@dataclass(frozen=True)
class WeightChannel:
    """A factor on each tracer's weight, from the catalogue's extra `columns`."""

    columns: tuple[str, ...]
    compute_factor: Callable[..., Column]


# A run whose data have a channel's columns gains the variable delta_rec_NAME.
WEIGHT_CHANNELS: dict[str, WeightChannel] = {}


def apply_weight_channels(catalog: Catalog) -> dict[str, Catalog]:
    """The catalogue with the weights of each channel that it has the columns for, by the channel's variable."""
    catalogs = {}
    for name, channel in WEIGHT_CHANNELS.items():
        if set(channel.columns) <= catalog.extra.keys():
            factor = channel.compute_factor(*(catalog.extra[column] for column in channel.columns))
            catalogs[CHANNEL_PREFIX + name] = replace(
                catalog, weight=factor if catalog.weight is None else factor * catalog.weight
            )
    return catalogs
