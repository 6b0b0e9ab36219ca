"""Densities and their sufficient statistics, with fast paths for stock pomegranate distributions."""
