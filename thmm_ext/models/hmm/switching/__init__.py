"""Markov-switching regressions: their states, and the hidden chain and the search of the centered form."""
