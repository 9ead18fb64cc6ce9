"""Support for earlier run formats: 1 (release 0.1.0), 2 (release 0.2.0) and 3 (release 0.3.0).

A stored run is upgraded in memory. These modules take the content of its files, and import nothing else from `runs`.
"""
