"""Gaussians, and the families that are built on them."""
