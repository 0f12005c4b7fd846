"""CPU-only implementations of the operations. Only `ops` imports this package."""
