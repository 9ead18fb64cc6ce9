"""`relvqa compare`: a grid of runs, its jobs and its tables."""
