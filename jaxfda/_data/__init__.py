"""Curves, tables, covariates, and the weights and dependence of a sample."""
