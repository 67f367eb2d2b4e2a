"""The files of a checkpoint: their names, the lock, and writing and reading them on any storage.

May import `model` and all below it.
"""
