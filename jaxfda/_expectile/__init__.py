"""Expectile and quantile regression of a number on a curve."""
