"""Closed-form solvers, and the projection of mask embeddings that they produce."""
