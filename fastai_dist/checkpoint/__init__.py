"""`CheckpointCallback` and `learn.load_checkpoint`: saving the state of a fit, and resuming from it.

callback   the public callback, which only holds options
loading    `learn.load_checkpoint`
fit        when a fit saves, and where it resumes
signals    SIGTERM and SIGUSR1, on which all ranks save and exit
manager    locks the folder, finds the checkpoint to resume from, and loads and snapshots the weights
matching   decides whether a stored fit is this one, and refuses the folder if not
history    the fits that this script or notebook has run in a folder so far
contents   a Learner's state as dicts, and back
files/     the format, the lock, and the writing and reading of the files

May import `identity` and all below it.
"""
