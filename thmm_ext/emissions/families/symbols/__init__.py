"""Tables of probabilities over symbols."""
