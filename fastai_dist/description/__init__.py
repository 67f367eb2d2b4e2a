"""Describing a Learner and its data as plain values, to compare them between ranks and between runs.

facts            the model's layers, the optimizer, the schedules and fastai's callbacks
hyperparameters  the arguments of layers, losses and callbacks, and the optimizer's current values
loaders          a loader's batch size, vocab and normalisation statistics
items            a summary of what a dataset holds, made without loading an item
sketch           a few numbers that stand for a tensor, and can be compared with a tolerance

`common.compare` compares the descriptions. Checkpoints store all but `hyperparameters`, so a later release must compute
the same keys and values.

May import `data`, `model` and all below them.
"""
