"""Addresses, the key-value store, and the secret with which a job signs its messages.

May import `settings` and `errors`.
"""
