"""Multipoles in the files of DESI's tools."""

from largerecon.stats.exchange.reading import read_multipoles
from largerecon.stats.exchange.writing import write_multipoles

__all__ = ["read_multipoles", "write_multipoles"]
