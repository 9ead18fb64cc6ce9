"""`relvqa probe`: interventions on the inputs of a trained run, and their effect on its answers."""
