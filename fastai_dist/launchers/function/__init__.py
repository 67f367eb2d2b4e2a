"""`launch(fn)`: running a function on several ranks from a notebook or a script.

May import `launchers.transfer` and `launchers.ranks`.
"""
