"""Finding, opening, validating and joining region files."""
