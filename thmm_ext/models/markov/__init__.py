"""What the GMM and the HMM share: a hidden Markov chain over emissions."""
