"""A small model, its recorded runs, and `compare` on them."""

import json
import math

import torch
from torch import nn
from torch.nn import functional

import conformance
from conformance import cli

WIDTH, VOCABULARY = 32, 48


class Attention(nn.Module):
    def __init__(self, eager, dropout):
        super().__init__()
        self.eager, self.dropout = eager, dropout
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        q, k, v = (each(x).unflatten(-1, (2, -1)).transpose(1, 2) for each in (self.query, self.key, self.value))
        if self.eager:
            mixed = (q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1) @ v
        else:
            mixed = functional.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(WIDTH, 3)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        tokens = x.flatten(0, 1)
        weights, chosen = self.gate(tokens).softmax(-1).max(-1)
        mixed = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            (rows,) = torch.where(chosen == number)
            mixed = mixed.index_add(0, rows, (expert(tokens[rows]) * weights[rows, None]).to(x.dtype))
        return mixed.view_as(x)


class Layer(nn.Module):
    def __init__(self, eager, dropout, routed):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(WIDTH), Attention(eager, dropout)
        dense = nn.Sequential(nn.Linear(WIDTH, 64), nn.ReLU(inplace=True), nn.Linear(64, WIDTH))
        self.mlp = Mixture() if routed else dense

    def forward(self, x):
        x = x + self.attention(self.norm(x))
        return x + self.mlp(x)


def model_of(seed=0, dtype=torch.bfloat16, eager=False, dropout=0.0, routed=False):
    torch.manual_seed(seed)
    layers = (Layer(eager, dropout, routed) for _ in range(2))
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *layers, nn.Linear(WIDTH, VOCABULARY)).to(dtype)


def batch(step, data=0):
    tokens = torch.randint(VOCABULARY, (4, 33), generator=torch.Generator().manual_seed(1000 * data + step))
    return tokens[:, :-1], tokens[:, 1:]


def loss_of(model, tokens, labels):
    device = next(model.parameters()).device
    return functional.cross_entropy(model(tokens.to(device)).flatten(0, 1).float(), labels.flatten().to(device))


def train(model, steps=2, data=0, microbatches=1, before_step=lambda step: None, **settings):
    optimizer = torch.optim.AdamW(model.parameters(), **settings)
    for step in range(1, steps + 1):
        before_step(step)
        for tokens, labels in zip(*(each.chunk(microbatches) for each in batch(step, data)), strict=True):
            (loss_of(model, tokens, labels) / microbatches).backward()
        optimizer.step()
        optimizer.zero_grad()


def record(folder, model, loop=train, **settings):
    with conformance.record(model, folder) as recorder:
        loop(model, **settings)
    assert not recorder.failed
    return folder


def compare(first, second, *options):
    """The exit status, and the JSON."""
    path = first.parent / "report.json"
    status = cli.main(["compare", str(first), str(second), "--json", str(path), *map(str, options)])
    return status, json.loads(path.read_text())


def found(first, second):
    status, report = compare(first, second)
    assert status == 1, report["headline"]
    return tuple(report["mismatch"][key] for key in ("step", "module", "cause"))
