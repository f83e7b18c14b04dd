"""Multipoles of a box or a survey, with their window and covariance."""
