"""Pairs, samples, the optimiser and evaluation."""
