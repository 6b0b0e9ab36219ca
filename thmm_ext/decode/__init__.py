"""Lattice decoding and forced alignment, with their acoustic, duration and language models."""
