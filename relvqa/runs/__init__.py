"""The run directory, its record, the digests of its inputs, and migrations."""
