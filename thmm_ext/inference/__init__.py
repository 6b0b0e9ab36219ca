"""Packed batches, input checks, threads and recursions: the only caller of the kernels."""
