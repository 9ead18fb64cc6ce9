"""Loading batches: their order, their padding and their transfer to the device."""
