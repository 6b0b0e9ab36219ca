"""Standard errors and intervals of a model's parameters, from the observed information."""
