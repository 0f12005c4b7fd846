"""Layer 4: domains, their per-image weights λ (`routing/`), and how those weights are applied."""
