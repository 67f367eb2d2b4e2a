"""Helpers that need no process group.

nested, rows, batching   walk nested values; find, cut and join their rows; divide a batch among ranks
digest, compare          tell whether two values are the same, and where they differ
snapshot, generators     save and restore the state of the user's objects and random generators
pickling, replacing      pickle for another process; write a file atomically
user_code, declarations  whether code is the user's, and whether it is `per_rank`
ledger, cgroups          what a run remembers between fits; a container's limits
wording, clock           phrases for messages; a clock that stands still while the job is suspended

May import `compat`.
"""
