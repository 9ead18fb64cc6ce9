"""Training: setup, the trainer and its step, optimizers and logging."""
