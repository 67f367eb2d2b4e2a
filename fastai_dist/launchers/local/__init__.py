"""Running the ranks of one machine. Start at `local_job.py`.

The foreground process passes signals to the agent, which has the fork server start and kill the ranks.

May import `launchers.cluster`, `launchers.ranks`, and `process` and all below it.
"""
