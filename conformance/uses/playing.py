"""Plays a session on a differentiable operator.

The plain calls that it is compared with come afterwards, so that they warm no cache for it. They are held to the
formula, so that a state which spoils both shows too.
"""

import gc
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from conformance.compare import Mismatch
from conformance.run.subject import Subject, copy_with_layout
from conformance.uses.caller import Results, Tensors, during, share_memory, undisturbed
from conformance.uses.calls import Call, Claim, Record
from conformance.uses.forward import arguments_of, leaves_of, run_forward
from conformance.uses.sessions import Options, Session, Step

# Under these, torch itself reads a changed tensor without a word.
_UNGUARDED = ("checkpoint", "reentrant", "save_on_cpu")
_CHANGED_IN_PLACE = re.compile(r"in.?place|modified", re.IGNORECASE)


def play(subject: Subject, build: Callable[..., Call], options: Options, session: Session) -> None:
    """`build(subject, seed, **options)` describes a call. Where autocast narrows, its `dtype` has 16 bits."""
    player = _Player(subject)
    for number, step in enumerate(session, 1):
        chosen = step.chosen(options)
        call = build(subject, step.seed, **chosen)
        if step.way.autocast and call.narrowed and chosen["dtype"] == torch.float32:
            call = build(subject, step.seed, **{**chosen, "dtype": torch.bfloat16})
        with during(f"call {number}"):
            player.forward(f"call {number}", step, call)
        player.land(step.way.then)
    player.land("all")
    player.results.release_all()
    claims, storages, refused = player.claims, player.storages, player.refused
    del player
    # On the host, save_on_cpu ties a saved output to its own graph. And autograd keeps the graph of a failed pass.
    if not refused and all(step.way.inside != "save_on_cpu" for step in session):
        _assert_freed(storages)
    for claim in claims:
        claim.judge()


def _assert_freed(storages: Mapping[str, StorageWeakRef]) -> None:
    if not all(storage.expired() for storage in storages.values()):
        gc.collect()
    if alive := [label for label, storage in storages.items() if not storage.expired()]:
        raise Mismatch(f"{alive[0]} stays in memory after the caller has dropped every tensor")


@dataclass
class _Flight:
    """A call that awaits its backward pass."""

    label: str
    record: Record
    leaves: dict[str, Tensor]
    arguments: dict[str, Tensor]
    output: Tensor
    # Something that backward may need was changed in place: it may refuse, but not give other values.
    may_refuse: bool = False


class _Player:
    def __init__(self, subject: Subject) -> None:
        self._subject, self._tensors = subject, Tensors()
        self._waiting: list[_Flight] = []
        self.results = Results()
        self.refused = False
        self.claims: list[Claim] = []
        self.storages: dict[str, StorageWeakRef] = {}

    def forward(self, label: str, step: Step, call: Call) -> None:
        subject, way = self._subject, step.way
        busy = {id(leaf) for flight in self._waiting for leaf in flight.leaves.values()}
        leaves = leaves_of(subject, call, way, self._tensors, busy)
        arguments = arguments_of(leaves, way)
        given = {name: copy_with_layout(tensor, "cpu") for name, tensor in arguments.items()}
        record = Record(subject, step, call, given, [name for name in leaves if not leaves[name].requires_grad])
        record.seed()
        with undisturbed(arguments, subject.device, random=call.random):
            output = run_forward(record, arguments)
        record.output_dtype = output.dtype
        trains = way.mode == "grad" and len(record.frozen) < len(leaves)
        self._check_output(record, arguments, output, trains)

        # Without a graph, torch's own matmul treats strided operands in another way.
        has_graph = way.mode == "grad" and way.inside != "reentrant"
        same_bits = has_graph or all(tensor.is_contiguous() for tensor in arguments.values())
        what, activation = f"the output of {label}", next(iter(arguments))
        self.claims.append(Claim(what, self.results.take(what, output), [(record, "output")], same_bits=same_bits))
        for name, tensor in ((what, output), (f"{activation} of {label}", arguments[activation])):
            self.storages[name] = StorageWeakRef(tensor.untyped_storage())
        if trains:
            self._waiting.append(flight := _Flight(label, record, leaves, arguments, output))
            if way.meddles and way.inside not in _UNGUARDED:
                self._meddle(flight, way.meddles, busy)
        elif way.overwrites:
            self.results.overwrite(output)

    def _check_output(self, record: Record, arguments: Mapping[str, Tensor], output: Tensor, trains: bool) -> None:
        dtypes = {record.call.upstream.dtype}
        # An operator may stay out of autocast, as many of torch's do.
        if record.step.way.autocast and not (self._subject.is_ours and record.call.bounds):
            dtypes |= {tensor.dtype for name, tensor in arguments.items() if name in record.call.narrowed}
        if output.dtype not in dtypes or output.shape != record.call.upstream.shape:
            wanted = f"{record.call.upstream.dtype} {list(record.call.upstream.shape)}"
            raise Mismatch(f"the output is {output.dtype} {list(output.shape)}, but must be {wanted}")
        if output.requires_grad != trains:
            raise Mismatch(f"the output has requires_grad={output.requires_grad}")
        if output.is_inference() and "inference" not in record.step.way.mode:
            raise Mismatch("the output is an inference tensor")
        if aliased := [name for name, tensor in arguments.items() if share_memory(tensor, output)]:
            raise Mismatch(f"the output shares its memory with {aliased[0]}")

    def _meddle(self, flight: _Flight, name: str, busy: set[int]) -> None:
        call = flight.record.call
        if name == "output":
            self.results.release(flight.output)
            flight.output.add_(1)
            self.results.take(f"the output of {flight.label}, changed in place", flight.output)
            flight.may_refuse = call.keeps_output
        elif name in flight.leaves and id(flight.leaves[name]) not in busy:
            tensor = flight.arguments[name].detach()
            tensor.copy_(1 - 2 * tensor if tensor.is_floating_point() else tensor.roll(1, -1))
            self._tensors.forget(flight.leaves[name])
            flight.may_refuse = name not in call.reusable

    def land(self, order: str) -> None:
        waiting = self._waiting
        groups = {
            "all": [[flight] for flight in waiting],
            "newest first": [[flight] for flight in reversed(waiting)],
            "together": [waiting] if waiting else [],
            "oldest": [[flight] for flight in waiting[:1]],
        }.get(order, [])
        self._waiting = {"wait": waiting, "oldest": waiting[1:], "drop": waiting[:-1]}.get(order, [])
        for flights in groups:
            label = " and ".join(flight.label for flight in flights)
            with during(f"the backward pass of {label}"):
                try:
                    self._passes(label, flights)
                except RuntimeError as error:
                    if not (any(flight.may_refuse for flight in flights) and _CHANGED_IN_PLACE.search(str(error))):
                        raise
                    self.refused = True

    def _passes(self, label: str, flights: Sequence[_Flight]) -> None:
        way = flights[0].record.step.way
        kind = way.backward if len(flights) == 1 else "backward"
        # There, even a bare autograd function that saves a leaf under saved-tensor hooks loses the leaf's hooks.
        if kind == "tensor hooks" and way.inside not in (None, "compression") and torch.__version__ < "2.8":
            kind = "backward"
        # A reentrant checkpoint does not work with autograd.grad.
        accumulates = kind in ("backward", "twice", "tensor hooks") or way.inside == "reentrant"
        leaves = (leaf for flight in flights for leaf in flight.leaves.values() if leaf.requires_grad)
        trained = list({id(leaf): leaf for leaf in leaves}.values())
        if kind == "input by input" and not accumulates:
            passes = [(0, [leaf]) for leaf in trained]
        else:
            passes = [(turn, trained) for turn in range(1 + ("twice" in kind))]
        for index, (turn, wanted) in enumerate(passes, 1):
            self._backward(label, flights, wanted, turn, accumulates, kind == "tensor hooks", index < len(passes))
        for flight in flights if way.overwrites else ():
            self.results.overwrite(flight.output)

    def _backward(
        self,
        label: str,
        flights: Sequence[_Flight],
        wanted: Sequence[Tensor],
        turn: int,
        accumulates: bool,
        hooked: bool,
        retain: bool,
    ) -> None:
        subject, outputs = self._subject, [flight.output for flight in flights]
        upstreams = [subject.place(flight.record.upstream(turn)) for flight in flights]
        watched = {f"upstream gradient {index}": upstream for index, upstream in enumerate(upstreams, 1)}
        watched |= {f"{name} of {each.label}": tensor for each in flights for name, tensor in each.arguments.items()}
        for leaf in wanted if accumulates else ():
            self.results.release(leaf.grad)
        before = [leaf.grad.to("cpu", copy=True) if accumulates and leaf.grad is not None else None for leaf in wanted]
        bare = {name: leaf for flight in flights for name, leaf in flight.leaves.items() if leaf.grad is None}
        fired: list[list[Tensor]] = [[] for _ in wanted]
        with undisturbed(watched, subject.device), ExitStack() as hooks:
            if hooked:
                hooks.enter_context(outputs[0].register_hook(lambda _, real=upstreams[0]: real))
                for leaf, seen in zip(wanted, fired, strict=True):
                    hooks.enter_context(leaf.register_hook(lambda g, seen=seen: seen.append(g.to("cpu", copy=True))))
            if accumulates:
                torch.autograd.backward(outputs, [torch.ones_like(outputs[0])] if hooked else upstreams, retain)
                grads = tuple(leaf.grad for leaf in wanted)
            else:
                grads = torch.autograd.grad(outputs, wanted, upstreams, retain, allow_unused=True)
        for name, leaf in bare.items():
            if leaf.grad is not None and not (accumulates and leaf.requires_grad):
                raise Mismatch(f"{name}.grad was set, though nobody asked for it")

        ways = [flight.record.step.way for flight in flights]
        relaid = ("compacting hooks", *(["save_on_cpu"] if subject.device.type != "cpu" else []))
        same_bits, mine = all(way.inside not in relaid for way in ways), []
        for leaf, grad, held, seen in zip(wanted, grads, before, fired, strict=True):
            terms = [(f.record, f"{name}.grad") for f in flights for name, each in f.leaves.items() if each is leaf]
            what = f"{terms[0][1]} of {label}" + " in its second backward pass" * turn
            if hooked and len(seen) != 1:
                raise Mismatch(f"a hook on {terms[0][1]} ran {len(seen)} times")
            self.claims += [Claim(f"{what}, in a hook", each, terms, turn, None, same_bits) for each in seen]
            copy = None if grad is None else self.results.take(what, grad)
            self.claims.append(Claim(what, copy, terms, turn, held, same_bits))
            # As for torch's addition, a gradient may be the upstream one itself.
            if grad is not None and not any(share_memory(grad, upstream) for upstream in upstreams):
                mine.append(grad)
        if ways[0].overwrites:
            with undisturbed({name: each for name, each in watched.items() if "upstream" not in name}, subject.device):
                for grad in mine:
                    self.results.overwrite(grad)
