"""`CheckpointCallback` and `learn.load_checkpoint`.

callback     the options
loading      `learn.load_checkpoint`
fit          when to save, and where to take a fit up again
series       the checkpoints of one fit, from locking the folder to unlocking it
signals      SIGTERM and SIGUSR1
team         the ranks, or one process

identity     refuses a checkpoint of another experiment
experiment   what is compared, and which differences an unchanged script can have
describing   the settings and the code of a layer, a loss or a transform
data_summary the same for a loader and its items

contents     takes a Learner's state, and puts it back
plain        that state as data that loads without running code
frozen       weights that are written once
best_models  the files of SaveModelCallback
unkept       warns of callbacks whose tensors are not kept

writing      the background thread
staging      the copy that it writes, if `free_memory` has room for one
reading      verifies a checkpoint, and passes it to the ranks
shards       torch.distributed.checkpoint
folder       the files' names, and pruning
lock         one job to a folder
storage      a folder on a disk or at a URL
"""
