"""Files, messages, errors, devices, boxes and packed rows: the pieces that every other package uses."""
