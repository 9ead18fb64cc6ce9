"""Edge sources: built-in graphs, users' builders, their cache, and the controls."""
