"""Knowing a fit by what it does, so that a later run can tell whether it has the same one.

record       all that is known of a fit, and the comparison of two such records
verdicts     which differences are refused, and which an unchanged script can have
facts        the plain facts: schedule, optimizer, sizes
items        a digest of what a dataset holds, and of its files
start        the starting weights and the seed
probe        what a few seeded batches give on their way through the model, the loss and the callbacks
sample       those batches
substitutes  the fixed weights that the probe runs on
isolation    keeps the probe from reaching files and loggers, and draws its random numbers on the CPU
sketch       a few numbers that stand for a tensor, and can be compared with a tolerance
old_formats  the comparison with checkpoints of formats 1 and 2
"""
