"""The sequence models, and the duration and label models that classifiers join to them."""
