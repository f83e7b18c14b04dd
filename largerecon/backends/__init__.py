"""Compiled loops and transforms on the plain arrays of one block."""
