"""The losses that are computed on slices, and made to add up to the global batch's. `step/loss.py` calls them.

    known          how fastai's, torch's and declared losses reduce a batch
    terms          a sum or a mean over the global batch, from each rank's total and count
    global_loss    corrects the result of `learn.loss_func`
    in_model       does the same for torch's losses that a model calls in its forward pass

May import `data`, `model`, `gathering` and all below them.
"""
