"""The model families, which implement `interface.Family`."""
