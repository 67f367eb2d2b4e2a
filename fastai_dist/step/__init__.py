"""One batch on its way through fastai's events: forward pass, loss, backward pass, optimizer step and metrics.

May import `consistency` and all below it.
"""
