"""Metrics files and experiment loggers."""
