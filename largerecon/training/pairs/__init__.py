"""Training pairs from users' simulations: a catalogue with the linear field that it grew from."""

from largerecon.training.pairs.pair import make_pair
from largerecon.training.pairs.validation import check_pair

__all__ = ["check_pair", "make_pair"]
