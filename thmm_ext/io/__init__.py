"""The model file. `container`, `kinds` and `format1` do not import torch."""
