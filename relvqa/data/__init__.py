"""From a data directory to batches: start at `dataset.open_dataset` and `loading.loader.BatchLoader`."""
