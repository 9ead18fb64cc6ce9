"""Question-conditioned graph layers, called as PyG's are."""
