"""Notebooks: running a saved one on every rank, and the shell in which `launch(fn)` feels like a cell."""
