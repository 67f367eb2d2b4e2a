"""The private names of torch and torch-xla that the package uses, and its temporary patches of them.

May import `compat.patching`.
"""
