"""Small Learners for scenarios. Sizes are chosen so that they do not divide."""

from fastai.vision.all import *


def points(count, seed=0, classes=3):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 5, generator=generator)
    return list(zip(x, (x[:, :classes] + 0.5 * torch.randn(count, classes, generator=generator)).argmax(1)))


class Counting(list):
    """A dataset that notes the indices which this process loads."""

    loaded = []

    def __getitem__(self, index):
        self.loaded.append(index)
        return super().__getitem__(index)


def mlp(norm=False, dropout=0.0):
    middle = [nn.BatchNorm1d(8)] * norm + [nn.Tanh()] + [nn.Dropout(dropout)] * (dropout > 0)
    return nn.Sequential(nn.Linear(5, 8, bias=not norm), *middle, nn.Linear(8, 3))


def loaders(bs, train=49, valid=13, **kwargs):
    return DataLoaders(
        TfmdDL(points(train), bs=bs, shuffle=True, **{"num_workers": 0, **kwargs}),
        TfmdDL(points(valid, 1), bs=bs, num_workers=0),
        device=default_device(),
    )


def learner(w, bs=4, train=49, valid=13, model=None, dls=None, norm=False, dropout=0.0, seed=0, **kwargs):
    """49 items leave one for the last global batch, on 2 ranks and on 3. `model` and `dls` are functions.

    The optimizer is SGD, since Adam would hide a gradient of the wrong size.
    """
    if seed is not None:
        set_seed(seed)
    dls = dls() if dls else loaders(w.bs(bs), train, valid)
    kwargs = {
        "loss_func": CrossEntropyLossFlat(),
        "metrics": accuracy,
        "lr": 0.02,
        "opt_func": partial(SGD, mom=0.9),
        **kwargs,
    }
    return Learner(dls, model() if model else mlp(norm, dropout), **kwargs)


def halves(model):
    return [params(model[0]), params(model[1:])]


def report(learn):
    recorder = learn.recorder
    return {"weights": learn.model.state_dict(), "losses": recorder.losses, "log": recorder.values, "lrs": recorder.lrs}


def fitted(w, learn, epochs=2, options=None, **kwargs):
    with w.ctx(learn, **(options or {})):
        learn.fit_one_cycle(epochs, **kwargs)
    return report(learn)


class Note(Callback):
    """Keeps `what(learn)` at each training batch that is not a dummy. It sees this rank's slice."""

    run_valid = False
    per_rank = True

    def __init__(self, what):
        self.what, self.notes = what, []

    def after_batch(self):
        if not getattr(self.dl, "dummy", False):
            self.notes.append(self.what(self.learn))


def at(event, action, when=lambda learn: True, order=0):
    """A callback that calls `action(learn)` at `event`, if `when(learn)`."""

    def handler(self):
        if when(self.learn):
            action(self.learn)

    return type("At", (Callback,), {event: handler, "order": order})()


def throw(error):
    def action(learn):
        raise error

    return action


def per_rank(code):
    """Declare a hook, a module or a callback."""
    code.per_rank = True
    return code
