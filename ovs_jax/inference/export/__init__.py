"""Exports a model, its domains and classes to a directory that runs without this package."""
