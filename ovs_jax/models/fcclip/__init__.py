"""FC-CLIP (Yu et al., 2023, arXiv 2308.02487)."""
