"""`relvqa import`: convert a checkpoint of OpenVQA's MCAN to a run directory."""
