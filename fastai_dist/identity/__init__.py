"""Recognising a fit, so that `CheckpointCallback` resumes the same experiment and refuses another.

A checkpoint stores a record of the fit: its `description`, a sketch of its initial weights, and sketches of what a
few seeded batches give in a dry run. A later run makes the same record, and compares the two.

record           makes the record, and compares it with a stored one
comparison       decides which differences are refused, and which an unchanged script can have too
labels           the phrases by which messages name them
initial_weights  the weights that the fit starts from, and the seed
sample           the seeded batches
dry_run          runs them through the model, the loss and the callbacks
fixed_weights    the weights that the dry run uses in place of the real ones
isolation        keeps the dry run from reaching files and loggers, and makes it compute alike on any device
old_formats      the comparison with checkpoints of formats 1 and 2

May import `description`, `sharding` and all below them.
"""
