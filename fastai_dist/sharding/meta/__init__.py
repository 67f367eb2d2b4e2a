"""Giving values to a model that was built on the meta device, and loading `distrib_ctx(weights=...)` into any model.

materialize    the entry point, which every rank calls once, ahead of the model's first run
values         works out each tensor's value, or this rank's shard of it
weight_files   opens safetensors and torch files, memory-mapped
key_matching   pairs the stored keys with the model's tensors
recording      records what constructors do on the meta device, and replays it on the host

May import the rest of `sharding` and all below it.
"""
