"""X-Decoder (Zou et al., 2023), for segmentation."""
