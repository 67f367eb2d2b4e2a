"""Code that we do not know sees the global batch. Here it is decided what may run on slices, and the rest is served.

probe, verdicts   whether a module or a transform treats rows independently, and when to ask again
divider           runs a model with its largest row-wise parts on slices
draws             one process's random numbers, on a slice
fields            `learn.xb`, `yb`, `pred` and the loss, gathered when unknown code reads them
audited           fastai's and torch's own code that is right on slices, some of it with a little help
"""
