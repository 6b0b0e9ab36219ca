"""Chains of states, and the one driver that runs their kernels over a batch."""
