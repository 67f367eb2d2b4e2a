"""The phrases by which messages name the keys of a fit's record, and their differences."""

import math

from ..common.compare import Difference

# The further parts of a key fill the braces. Format 2 has these phrases for its keys, so they must not be reworded.
_LABELS = {
    "epochs": "the number of epochs",
    "seed": "the seed",
    "layers": "the model's layers",
    "optimizer": "the optimizer",
    "groups": "the optimizer's parameter groups",
    "lookahead": "{} of Lookahead",
    "frozen": "what is frozen",
    "wd_bn_bias": "wd_bn_bias",
    "scheduled": "the hyperparameters that have a schedule",
    "schedule": "the schedule of {}",
    "hyper": "the hyperparameter {}",
    "callbacks": "the callbacks that change what is learnt",
    "callback": "{1} of {0}",
    "best_model": "the best model that SaveModelCallback ends the fit with",
    "n_acc": "n_acc of GradientAccumulation, over all ranks",
    "batch_size": "the global batch size",
    "loader": "{} of the training loader",
    "size": "the size of the {} set",
    "vocab": "the vocab of the {} set",
    "items": "the items of the {} set ({})",
    "order": "the order of the items of the {} set ({})",
    "files": "the files of the {} set ({})",
    "normalize": "the Normalize statistics of the {} set",
    "measured": "the measured Normalize statistics of the {} set",
    "start": "the starting weights",
    "sampler": "the order in which the {} loader draws its items",
    "loaded": "the items that the {} set loads",
    "batches": "the {} batches (their transforms, or how they are collated)",
    "pattern": "the batch transforms of the {} set",
    "inputs": "what the callbacks make of the {} batches",
    "layer": "the output of the model's layer {}",
    "outputs": "the model's {} output",
    "loss": "the {} loss",
    "gradients": "the gradients",
    "weights": "what the callbacks do to the weights",
    "settings": "what the callbacks do to the hyperparameters, or freeze",
    "copies": "the copies of the weights that callbacks keep",
    "step": "the optimizer's step",
}
_DIGESTS = ("items", "order", "files")  # whose values would tell the user nothing


def label(key: str) -> str:
    """Return the phrase for a key, such as "the size of the training set" for "size/training"."""
    kind, *parts = key.split("/", 2)
    return _LABELS[kind].format(*parts)


def explain(difference: Difference) -> str:
    """Return a phrase that names a difference between a checkpoint and this run, with the values of both."""
    name = label(difference.key) if difference.kind in _LABELS else difference.key
    if difference.detail or difference.kind in _DIGESTS:
        return (name + difference.detail).strip()
    saved, now = difference.first_mismatch()
    if difference.kind == "schedule":
        saved_peak, peak = max(difference.expected), max(difference.found)
        if not math.isclose(saved_peak, peak, rel_tol=0.02):
            saved, now = f"a peak of {saved_peak:.3g}", f"a peak of {peak:.3g}"
    saved, now = (f"{value:.7g}" if isinstance(value, float) else value for value in (saved, now))
    return f"{name}: it has {saved}, and this run has {now}".strip()
