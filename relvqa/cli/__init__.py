"""Argument parsing and printing. Each command imports its implementation only when it runs."""
