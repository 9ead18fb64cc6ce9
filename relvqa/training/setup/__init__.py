"""Building a network and its data loaders from options: defaults, parent runs and resuming."""
