"""What the names, classes and parameters of the two models' modules say about their arithmetic."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

from conformance.recording.writer import Header

T = TypeVar("T")

_LAYER = re.compile(r"Linear|Conv|Norm|Embedding")
# These search a module's last name and its classes.
_ROUTER = re.compile(r"rout(e|er|ing)\b|top_?k|gat(e|ing)\b", re.IGNORECASE)
_EXPERTS = re.compile(r"(?<!shared_)(?<!shared)experts\b", re.IGNORECASE)
_BLOCK = re.compile(r"(moe|switch|mixture\w*)_?(block|layer|mlp|ffn)?\b", re.IGNORECASE)
_SMOOTH = re.compile(r"GELU|SiLU|Swish|Tanh|Sigmoid|Softplus|Mish|Dropout|Identity", re.IGNORECASE)
_ATTENTION = re.compile(r"att(n|en)|mha|softmax", re.IGNORECASE)


class Structure:
    def __init__(self, first: Sequence[Header], second: Sequence[Header]) -> None:
        self._runs = [{name: words for each in run for name, words in each.modules.items()} for run in (first, second)]
        self.frozen = [{name for each in run for name in each.frozen} for run in (first, second)]
        names = self._runs[0].keys() | self._runs[1].keys()
        words = {name: [run[name] for run in self._runs if name in run] for name in names}
        titles = {name: " ".join([name.rpartition(".")[2], *(each[0] for each in words[name])]) for name in names}
        parents = {parent(name) for name in names if name}
        simple = {name for name in names - parents if all(set(each[1:]) <= {"weight", "bias"} for each in words[name])}

        # Linear layers, convolutions, embeddings and norms.
        self.layers = {name for name in simple if all(_LAYER.search(each[0]) for each in words[name])}
        self.embeddings = {name for name in self.layers if "Embedding" in titles[name]}
        self.norms = {name for name in self.layers if "Norm" in titles[name]}
        self.convolutions = {name for name in self.layers if re.search(r"Conv(Transpose)?\dd", titles[name])}
        self.attending = {name for name in names if _ATTENTION.search(titles[name])}
        self.parents = parents
        self.routers = {name for name in names if _ROUTER.search(titles[name])}
        self.experts = {name for name in names if _EXPERTS.search(titles[name])}
        inner = self.routers | self.experts
        blocks = {name for name in names if _BLOCK.search(titles[name])} | {parent(name) for name in inner}
        # Their results jump when a choice of experts flips.
        self.routing = (inner | blocks) - self.layers
        self.pointwise = simple - self.layers - self.attending - self.routing
        smooth = {name for name in self.pointwise if _SMOOTH.search(titles[name])}
        activations = {name for name in smooth if "drop" not in titles[name].lower() and "Identity" not in titles[name]}
        blocks = {parent(name) for name in self.attending} - {parent(name) for name in self.layers - self.norms}
        # They hide no ReLU or maximum.
        self.smooth = self.layers | self.attending | smooth | blocks | {parent(name) for name in activations}
        self.dropping = {name for name in names if "drop" in titles[name].lower()}
        # Another implementation, whose inner tensors may follow other conventions.
        self.rebuilt = {name for name in names if self._runs[0].get(name) != self._runs[1].get(name)}
        self.rebuilt |= {parent(name) for name in self.rebuilt}


def parent(module: str) -> str:
    return module.rpartition(".")[0]


def lineage(module: str) -> Iterator[str]:
    """The module, its parent, and so on to the root."""
    yield module
    while module:
        module = parent(module)
        yield module


def nearest(by_module: Mapping[str, T], module: str, default: T) -> T:
    return next((by_module[name] for name in lineage(module) if name in by_module), default)
