"""Small neural networks and their training. They know nothing of emissions or classifiers."""
