"""`recompute=True`: torch's activation checkpointing, on blocks that are chosen by the size of their activations.

plan     chooses which modules, and which runs of a Sequential's layers, to recompute
replay   checkpoints one call, so that its recomputation sees the same state and has no side effects
blocks   applies the plan to a training batch, and measures the activations for the next plan

May import `global_batch` and all below it.
"""
