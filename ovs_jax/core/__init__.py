"""Layer 1: types, errors, files, downloads and devices. It has no segmentation code."""
