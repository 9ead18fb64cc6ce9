"""Layers that encode text."""
