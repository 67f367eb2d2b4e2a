"""`recompute=True`: torch's activation checkpointing, on blocks that are chosen by the size of their activations.

plan     which modules, and which runs of a Sequential's layers, to recompute
replay   a call that can be repeated as it was, and then leaves no trace
blocks   applies the plan to a training batch, and measures the activations for the next plan
"""
