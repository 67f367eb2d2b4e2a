"""Checking that the ranks have the same model, settings and data, and that their replicas stay equal.

agreement  the checks before a fit or an evaluation
loaders    their part that is about the data
order      the checks at the start of each epoch: the order of the items, and a stream's first batch
replicas   the checks during a fit: hyperparameters, weights and buffers
comparing  comparing the ranks' descriptions, in one collective if they are equal
samples    comparing what the ranks have loaded

May import `description`, `options` and all below them.
"""
