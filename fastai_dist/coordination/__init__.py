"""Helpers for a script's ranks: run once, run first, split work, gather objects, and work alone.

May import `process` and all below it.
"""
