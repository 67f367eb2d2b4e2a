"""Helpers that know nothing of ranks: nested values, rows, digests, snapshots, pickling and atomic writes.

May import `compat`.
"""
