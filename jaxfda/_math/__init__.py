"""Mathematics that knows nothing about curves."""
