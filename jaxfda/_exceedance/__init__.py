"""Time above thresholds as a distribution, and regression in Wasserstein space."""
