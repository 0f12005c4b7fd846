"""Layer 5: compiled programs, batching, evaluation and export."""
