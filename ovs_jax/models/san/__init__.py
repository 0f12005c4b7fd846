"""SAN, the Side Adapter Network (Xu et al., 2023)."""
