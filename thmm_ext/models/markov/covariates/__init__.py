"""Transitions that depend on inputs: their slots, their chain, their M-step and the search for their maximum."""
