"""Small models on nodes of unequal size, beside the PyTorch loop that one would write."""

import copy
import time
from statistics import median

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import covey
from benchmarks.common import report

NODES, ROUNDS, BATCH, LR = 100, 6, 32, 0.05


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.enter, self.norm = nn.Linear(30, 48), nn.LayerNorm(48)
        self.inner, self.leave = nn.Linear(48, 48), nn.Linear(48, 5)

    def forward(self, x):
        x = self.enter(x)
        return self.leave(x + functional.gelu(self.inner(self.norm(x))))


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.leave = nn.Embedding(200, 16), nn.Linear(16, 5)

    def forward(self, x):
        return self.leave(self.embed(x).mean(1))


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn, self.leave = kind(3, 16, batch_first=True), nn.Linear(16, 5)

    def forward(self, x):
        return self.leave(self.rnn(x)[0][:, -1])


def stack(*middle):
    return nn.Sequential(nn.Linear(30, 64), *middle, nn.Linear(64, 5))


def transformer():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    return nn.Sequential(layer, nn.Flatten(), nn.Linear(8 * 16, 5))


def convolutional(kind, width):
    return nn.Sequential(
        kind(1, 8, 3), nn.ReLU(), kind(8, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(width, 5)
    )


def cases():
    """By name: the model, the shape of a row, and the loss."""
    entropy = functional.cross_entropy
    return {
        "logistic": (nn.Linear(30, 5), (30,), entropy),
        "MLP": (stack(nn.ReLU()), (30,), entropy),
        "MLP, own loss": (stack(nn.Tanh()), (30,), nn.CrossEntropyLoss(label_smoothing=0.1)),
        "MLP, dropout": (stack(nn.ReLU(), nn.Dropout(0.2)), (30,), entropy),
        "MLP, BatchNorm": (stack(nn.BatchNorm1d(64), nn.ReLU()), (30,), entropy),
        "residual, LayerNorm": (Residual(), (30,), entropy),
        "embedding": (Words(), (12,), entropy),
        "1-D convolution": (convolutional(nn.Conv1d, 8 * 26), (1, 30), entropy),
        "2-D convolution": (convolutional(nn.Conv2d, 8 * 16), (1, 8, 8), entropy),
        "GRU": (Recurrent(nn.GRU), (10, 3), entropy),
        "LSTM": (Recurrent(nn.LSTM), (10, 3), entropy),
        "transformer": (transformer(), (8, 16), entropy),
    }


def plain_round(model, loss, nodes):
    started, local = time.perf_counter(), copy.deepcopy(model)
    start, rows = model.state_dict(), sum(len(y) for _, y in nodes)
    mean = {name: torch.zeros(tensor.shape) for name, tensor in start.items()}
    optimiser = torch.optim.SGD(local.parameters(), lr=LR)
    for x, y in nodes:
        local.load_state_dict(start)
        for batch in torch.randperm(len(y)).split(BATCH):
            if len(batch) > 1:
                optimiser.zero_grad()
                loss(local(x[batch]), y[batch]).backward()
                optimiser.step()
        for name, tensor in local.state_dict().items():
            mean[name] += tensor * (len(y) / rows)
    model.load_state_dict(mean)
    return time.perf_counter() - started


def run():
    torch.manual_seed(0)
    sizes = np.random.default_rng(0).lognormal(4.5, 0.8, NODES).astype(int) + 2
    for name, (model, shape, loss) in cases().items():
        draw = (lambda *s: torch.randint(200, s)) if name == "embedding" else torch.randn
        nodes = [(draw(size, *shape), torch.randint(5, (size,))) for size in sizes.tolist()]
        training = covey.Training(rounds=ROUNDS, batch=BATCH, lr=LR)
        history = covey.simulate(
            covey.Job(model=model, loss=loss, training=training), nodes
        ).history
        ours = median(line["seconds"] for line in history)
        theirs = median(plain_round(model, loss, nodes) for _ in range(ROUNDS))
        figures = f"{ours:.4f} s a round; plain loop {theirs:.4f} s; {theirs / ours:.1f}x"
        report(name, figures, "3x", theirs >= 3 * ours)
