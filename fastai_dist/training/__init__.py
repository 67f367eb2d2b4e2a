"""One fit or evaluation of a Learner that has a `DistributedTrainer`, down to each pass over a loader.

    trainer            the callback, which only holds the options
    entry_points       opens a session for `validate`, `get_preds`, `tta` and `lr_find`; `patches` does so for `fit`
    session            prepares the Learner for the ranks, and makes it ordinary again afterwards
    loop               routes the stages and events of fastai's loop
    passes             sets up one pass over a loader, and hands its batches to `step`
    wrapped_loaders    wraps the Learner's loaders, so that their length is the number of steps
    announcement       the line that says what is training

May import `step` and all below it.
"""
