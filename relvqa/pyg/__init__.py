"""The PyG `Dataset` interface."""
