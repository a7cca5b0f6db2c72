"""Time above thresholds as a distribution (eqs. 13 to 16 of the exceedance paper)."""
