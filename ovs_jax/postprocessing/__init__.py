"""Conversion of classified mask proposals to semantic, panoptic or instance results, in JAX.

A family's `Postprocessor` selects `Candidates` on the mask grid. `rendering` upsamples them
to the output, one window at a time. Only ids, packed masks and a `SegmentTable` are fetched.
"""
