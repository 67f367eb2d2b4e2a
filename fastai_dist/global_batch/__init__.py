"""Decides what code may run on slices, and gives all other code the global batch.

state                  what one fit or evaluation keeps of the parts below
divider                runs a model with its largest row-wise parts on slices
transforms             does the same for a loader's batch transforms
fields, deferred       `learn.xb`, `yb`, `pred` and the loss, gathered when unknown code reads them
probe, observer        test whether a module or a transform treats rows independently
verdicts, stock        cache the probe's results, and say when to probe again
draws                  one process's random numbers, on a slice
communication          the user's own collectives
audited                fastai's and torch's code that is known to be right on slices
adapters               fastai's code that needs a correction to be so
context, summary       whether the running code has a slice; the line that tells the user

May import `losses` and all below it.
"""
