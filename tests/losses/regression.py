"""A small regression for trying losses on. Its last global batches leave a rank with one row, and with none."""

from fastai.vision.all import *


def table(count, seed, missing=0.0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 5, generator=generator)
    y = x[:, :3] + 0.5 * torch.randn(count, 3, generator=generator)
    y[torch.rand(count, 3, generator=generator) < missing] = float("nan")
    return list(zip(x, y))


def regression(w, loss_func, model=None, missing=0.0, dls=None, **kwargs):
    """A global batch has 6 rows. Training ends with one of 2 rows, and validation with one of 5."""
    set_seed(0)
    bs = 6 // w.size
    dls = dls(bs) if dls else DataLoaders(
        DataLoader(table(20, 0, missing), bs=bs, shuffle=True), DataLoader(table(11, 1, missing), bs=bs)
    )  # fmt: skip
    model = model() if model else nn.Linear(5, 3)
    return Learner(dls, model, loss_func, **{"opt_func": SGD, "lr": 0.05, **kwargs})


def trained(w, learn, epochs=2, **kwargs):
    """The weights and all that was logged. Any warning of ours is an error: the result is to be exact."""
    with warnings.catch_warnings(), learn.no_bar(), learn.no_logging(), w.ctx(learn):
        warnings.filterwarnings("error", category=UserWarning, module="fastai_dist")
        learn.fit(epochs, **kwargs)
    return {"weights": learn.model.state_dict(), "losses": learn.recorder.losses, "log": learn.recorder.values}


def error(pred, y):
    return (pred - y.nan_to_num()) ** 2 * ~y.isnan()
