"""Layers that treat the rows of a batch together, each in another way. Some pass a simple probe."""

from fastai.vision.all import *


class Between(Module):
    """Calls its three layers from a `forward` of its own."""

    def __init__(self, first, middle, last):
        self.first, self.middle, self.last = first, middle, last

    def forward(self, x):
        return self.last(self.middle(self.first(x)))


class GateThatOpens(Module):
    def __init__(self):
        self.gate = nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return x + self.gate * x.mean(0)


class KeepsAStatistic(Module):
    def __init__(self):
        self.centre = torch.zeros(8)

    def forward(self, x):
        out = x - self.centre
        if self.training:
            self.centre = x.detach().mean(0)
        return out


class Codebook(Module):
    def __init__(self):
        self.codes = nn.Parameter(torch.randn(4, 8), requires_grad=False)

    def forward(self, x):
        weights = (x.detach() @ self.codes.T).softmax(1)
        out = x + weights @ self.codes.clone()
        if self.training:
            self.codes.data.lerp_(weights.T @ x.detach() / weights.sum(0)[:, None], 0.1)
        return out


class WarmsUp(Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x - x.mean(0) if self.calls > 2 else x


class NormalisesGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return 0.1 * grad / grad.norm()


class ClampsGradients(NormalisesGradients):
    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-0.01, 0.01)


def hooks_its_gradient(x):
    x = x.clone()
    if x.requires_grad:
        x.register_hook(lambda grad: grad - grad.mean(0))
    return x


class NormedTable(Module):
    def __init__(self):
        self.table, self.norm = nn.Parameter(torch.randn(8, 8)), nn.BatchNorm1d(8)

    def forward(self, x):
        return x @ self.norm(self.table) / 3


def of(func):
    return lambda: Lambda(func)


MIXING_LAYERS = {
    "batch statistics": of(lambda x: x - x.mean(0) / 2),
    "a gate that opens": GateThatOpens,
    "the number of rows": of(lambda x: x / len(x) ** 0.5),
    "a row's place": of(lambda x: x + torch.arange(len(x), device=x.device)[:, None] / 8),
    "above a threshold": of(lambda x: x / (x.abs().max() / 2.5).clamp(min=1)),
    "a capacity": of(lambda x: x * (torch.arange(len(x), device=x.device)[:, None] < 6)),
    "groups of rows": of(lambda x: x + x.roll(5, 0) if len(x) > 5 else x),
    "a shuffle": of(lambda x: x + x[torch.randperm(len(x))] / 2),
    "a plain attribute": KeepsAStatistic,
    "codebook": Codebook,
    "after a warm-up": WarmsUp,
    "a backward pass": of(NormalisesGradients.apply),
    "a backward pass that is not linear": of(ClampsGradients.apply),
    "a hook": of(hooks_its_gradient),
    "batch norm on a table": NormedTable,
}
