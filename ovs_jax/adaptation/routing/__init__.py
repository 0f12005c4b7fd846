"""Computes λ, each image's weight per domain, which users see as `Result.weights`.

λ is the return value of a router's `__call__`, in `routers.py`. The default is `SupportRouter`.
`merging.merge_weights` and `solvers.projection.apply_projections` apply it.
"""
