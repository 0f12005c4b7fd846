"""Layer 7: the public objects."""
