"""Lattices of labelled segments: how they are generated from frames, and the recursions over them."""
