"""Curves, and smoothing them."""
