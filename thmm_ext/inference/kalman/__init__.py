"""Linear-Gaussian systems."""
