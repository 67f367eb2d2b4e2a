"""The way of one batch through fastai's events, on several ranks.

fastai's own loop drives. For each pass over a loader, `training/passes.py` makes a step, which the loop then calls:

    train_step     `TrainStep` trains on several ranks. Begin reading here
    eval_step      `EvalStep` validates or predicts on several ranks
    solo_step      `SoloStep` does either in a single process, if that needs something which fastai lacks
    base           the interface that the three share

A batch goes through these modules, in this order:

    batches        prefetches this rank's slice. Its `metadata`, such as its rows, is sent ahead to the other ranks
    forward        runs the model, on the slice if the model treats each row by itself
    loss           gives a known loss function the slice, and any other the global batch
    backward       weights the slice's loss by its share of the rows, and all-reduces buckets of gradients as they fill
    reduce         all-reduces the last bucket, the loss and the next batch's metadata, once for each optimizer step
    metrics        keeps partial results, which the ranks merge at the end of the pass
    predictions    does the same for what `get_preds` collects

`callbacks` calls the Learner's callbacks between these stages, and `accumulation` adapts `GradientAccumulation`.

May import `consistency` and all below it.
"""
