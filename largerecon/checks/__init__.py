"""Checks that inputs do not contradict each other. Each returns its mismatches, as messages that name the cause."""
