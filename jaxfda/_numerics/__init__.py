"""Numerical building blocks that know nothing about curves."""
