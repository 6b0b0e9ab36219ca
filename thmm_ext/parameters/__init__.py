"""The record of a model's parameters: reading it, updating it, and writing it back."""
