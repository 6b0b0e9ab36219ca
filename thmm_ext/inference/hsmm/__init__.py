"""Chains whose states have explicit durations."""
