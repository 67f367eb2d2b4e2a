"""Calling a Learner's callbacks on several ranks.

    caller      lists each event's handlers, and calls those of the events between batches
    handlers    calls those within a batch, and gives each a slice or the global batch
    audited     helps the few handlers of fastai's that are not right on a slice by themselves
    cancels     has all ranks follow a Cancel exception that one of them raises

May import what `step` may, and nothing else of `step`.
"""
