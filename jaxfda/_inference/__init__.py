"""Monte Carlo studies, and the bands, tests and radii built on them."""
