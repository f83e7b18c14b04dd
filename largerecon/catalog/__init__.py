"""Catalogues: checking them, and handing their particles to blocks."""

from largerecon.catalog.catalog import Catalog

__all__ = ["Catalog"]
