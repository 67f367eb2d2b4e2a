"""Checking that the ranks have the same model, settings and data, and that their replicas stay equal.

May import `options` and all below it.
"""
