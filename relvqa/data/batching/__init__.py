"""The packed batch that a model receives, and its parts."""
