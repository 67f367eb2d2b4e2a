"""Copying a call and the calling session's state into workers, for `launch(fn)` and `nprocs`.

May import `process` and all below it.
"""
