"""`CheckpointCallback` and `learn.load_checkpoint`.

callback     the options
loading      `learn.load_checkpoint`
fit          when to save, and where to take a fit up again
series       the checkpoints of one fit, from locking the folder to unlocking it
signals      SIGTERM and SIGUSR1
team         the ranks, or one process

run          what this script or notebook has done in a folder so far
identity     finds the stored fit that a new one is, or refuses the folder

contents     takes a Learner's state, and puts it back
plain        that state as data that loads without running code
frozen       weights that are written once
best_models  the files of SaveModelCallback

writing      the background thread
staging      the copy that it writes, if `free_memory` has room for one
reading      verifies a checkpoint, and passes it to the ranks
shards       torch.distributed.checkpoint
folder       the files' names, and pruning
lock         one job to a folder
retrying     errors of the storage that may pass
storage      a folder on a disk or at a URL
"""
