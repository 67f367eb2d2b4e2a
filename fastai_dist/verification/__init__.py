"""`verify_distributed`: a few batches on the ranks and as one process, compared.

verify       the whole check, in order
loading      loads a few small global batches both ways, and compares them
runs         trains and validates on those batches, as one process or on the ranks
probe        notes what each batch of such a run computes
comparison   finds the first thing that differs by more than rounding explains
report       the table, and the message for each kind of difference

held_loaders a loader whose randomness is the same for a slice as for the whole batch
replay       a loader that gives those batches again
callbacks    which of the Learner's callbacks take part
operations   holds random draws equal, and imitates rounding
sketches     small summaries of large tensors
"""
