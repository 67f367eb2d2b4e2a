"""Jobs on several machines: the rendezvous, membership, and the decision after each attempt.

May import `launchers.ranks`, and `process` and all below it.
"""
