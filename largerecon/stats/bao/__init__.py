"""The fit of the BAO scale to multipoles."""
