"""Running the ranks of one machine: the agent, the fork server and the foreground process.

May import `launchers.cluster` and `launchers.ranks`.
"""
