"""Structural time series: a trend, a season, an autoregression and regressors, in noise."""
