"""The hidden Markov model, and the kinds of transitions that it is composed with."""
