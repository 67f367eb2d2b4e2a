"""The files of a checkpoint, on a disk or in an object store. docs/architecture.md describes the format.

writing       writes a snapshot in a background thread, and commits it atomically
staging       the copy of the tensors that the thread writes, if `free_memory` finds room for one
reading       verifies a checkpoint, and broadcasts it to the ranks
shards        sharded tensors, through torch.distributed.checkpoint
frozen        weights that do not change, which are written once
best_models   copies of SaveModelCallback's files
plain         values in a form that `torch.load(weights_only=True)` reads
folder        the names of the files, and the deletion of old ones
lock          lets one job at a time write to a folder
storage       file operations at a path or an fsspec URL
retrying      retries after transient errors of the storage
group         object collectives that also work in a single process

May import `sharding` and all below it.
"""
