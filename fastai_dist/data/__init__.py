"""Gives each rank its slice of every global batch. A new kind of loader gets a `Source` here.

loader                    the public `DistributedDL`, and the choice of a source
source                    the interface of all sources
fastai_loaders, tables    sources for fastai's indexed loaders, and for its tabular one
torch_loaders             for torch's indexed loaders
iterables                 for streams, and for data that is presharded
prefetcher                prefetches a source's batches during an epoch
collating                 tests whether a collate function of the user's may be given a slice
workers, own_gpu          a rank's loader workers; its GPU

May import `process` and all below it.
"""
