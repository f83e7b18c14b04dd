"""The public functions that run the method: they check arguments, plan, and write results."""
