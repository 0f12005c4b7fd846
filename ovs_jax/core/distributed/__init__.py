"""Device meshes, and runs on several processes."""
