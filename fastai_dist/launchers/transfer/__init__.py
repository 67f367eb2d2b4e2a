"""Copying a call and the calling session's state into workers. `launch(fn)` and `nprocs` both use `caller_state.py`.

May import `process` and all below it.
"""
