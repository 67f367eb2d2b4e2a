"""Keeps the ranks' copies of a model the same.

reducer, buckets   average the gradients, bucket by bucket, during the backward pass
embeddings         does so for large embedding tables, by the rows that were looked up
batchnorm          batch norm with the global batch's statistics
optimizers         one interface to fastai's, Lookahead and torch's optimizers
fused_optimizers   fastai's SGD, RMSProp and Adam on torch's foreach kernels
placement          where the model lives during a fit
weights            compares and broadcasts the weights
owned/             the state that callbacks, the loss and other objects keep

May import `process` and all below it.
"""
