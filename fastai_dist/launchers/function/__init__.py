"""`launch(fn)`: running a function on several ranks from a notebook or a script.

`launch.py` and `cell_output.py` run in the caller; `worker.py` and `worker_shell.py` in the ranks.

May import `launchers.transfer`, `launchers.ranks`, and `process` and all below it.
"""
