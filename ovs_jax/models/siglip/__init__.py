"""The default family: frozen SigLIP and DINOv2 encoders with a small trainable decoder."""
