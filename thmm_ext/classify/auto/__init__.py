"""The default recipes, which choose their models from the training data."""
