"""Fréchet regression of distributions, and expectile and quantile regression on curves."""
