"""Local polynomial smoothing (eq. 12 of the exceedance paper), and `denoise`."""
