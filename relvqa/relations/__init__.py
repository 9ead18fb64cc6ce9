"""Fitting and scoring the relation classifier."""
