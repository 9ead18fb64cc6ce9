"""`relvqa report`: an HTML page for error analysis of one or more runs."""
