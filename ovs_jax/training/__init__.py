"""Gradient-based and closed-form training of decoders and domains, on frozen features."""
