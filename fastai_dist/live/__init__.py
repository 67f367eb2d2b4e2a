"""`distrib_ctx(nprocs=N)`: the calling process is rank 0, and persistent workers are the other ranks.

For each fit or evaluation the workers get a copy of the Learner, all ranks join a new job, and each makes the ordinary
call as under a launcher. Then they leave the job, and the workers drop their copies. Read `hooks.py`, `caller.py` and
`worker.py` first.

May import `patches` and all below it.
"""
