"""Compares a run with stock Megatron a step at a time, from shared state: gradients, then updates, then replicas."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from conformance import tolerances
from conformance.compare import Mismatch, allowed_training_error, assert_identical, assert_share, rms
from conformance.run import evidence
from conformance.run.subject import Subject
from conformance.training.description import Model, Run
from conformance.training.groups import from_every_rank
from conformance.training.job import Job
from conformance.training.routing import Routing
from mindspeed_npu.megatron.features import Options
from mindspeed_npu.megatron.flags import Effect


def arithmetic_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `options`, implied ones included, that may change how gradients round."""
    return Options.from_names(options).given(Effect.ROUNDS)


def without_features(run: Run) -> Run:
    """The same model on the same data, as stock Megatron computes it: each rank has whole sequences."""
    layout = replace(run.layout, cp=1, replicas=run.layout.cp * run.layout.replicas)
    options = Options.from_names(run.options).baseline().given()
    return replace(
        run, layout=layout, model=_among_replicas(run.model, run.layout.cp), options=options, dense_masks=True
    )


def compare_with_stock(subject: Subject, run: Run, steps: int = 2, baseline: Mapping[str, Any] | None = None) -> None:
    """Trains `run` beside stock, or in its own layout with only the options `baseline`. For `ranks.run`.

    Where the options that differ only move data, everything must be bit-identical. Otherwise gradients are judged
    against stock in fp32, and updates from identical gradients.
    """
    stock = without_features(run)
    if baseline is not None:
        stock = replace(run, options={**stock.options, **baseline})
    comparison = Comparison(Job(subject, run), Job(subject, stock), subject)
    for batch in range(steps):
        comparison.step(batch)
    comparison.finish()


class Comparison:
    """Its methods are collective, and raise a Mismatch on every rank or on none."""

    def __init__(self, candidate: Job, baseline: Job, subject: Subject) -> None:
        self.candidate, self.baseline = candidate, baseline
        if candidate.parameter_map.shapes != baseline.parameter_map.shapes:
            odd = sorted(candidate.parameter_map.shapes.items() ^ baseline.parameter_map.shapes.items())
            raise Mismatch(f"the checkpoints of the two models differ in {odd}")
        ours, theirs = candidate.run.options, baseline.run.options
        same_split = candidate.run.layout.cp == baseline.run.layout.cp
        same_gradients = same_split and arithmetic_options(ours) == arithmetic_options(theirs)
        self._same_updates = same_gradients and bool(ours.get("fused_adamw")) == bool(theirs.get("fused_adamw"))
        self._oracle = None if same_gradients else Job(subject, _in_fp32(baseline.run))
        # This rank's mean loss at each step, on the last pipeline stage.
        self.losses: dict[str, list[float]] = {"ours": [], "stock": []}
        self._masters = candidate.optimizer_state()
        self._assert_identical("first masters", self._masters, baseline.optimizer_state())
        self._buffers = candidate.buffers()

    def step(self, batch: int) -> None:
        when = f"step {batch + 1}:"
        self._assert_buffers(f"{when} first value", self.candidate)
        for job in filter(None, (self.baseline, self._oracle)):
            job.fill_buffers(self._buffers)
        routing = Routing()
        with routing.following(self.candidate):
            losses = self.candidate.forward_backward(batch)
        # Only now, because under gather overlap it is the forward pass that completes the weights.
        weights = self._checked_weights(f"{when} weights")
        gradients = self.candidate.gradients()
        if not (gradients.isfinite().all() and gradients.any()):
            raise Mismatch(f"{when} the gradients are all zero, or not finite")

        if not self._same_updates:
            self.baseline.parameter_map.fill(self.baseline.weight_parts(), weights)
            self.baseline.parameter_map.fill(self.baseline.state_parts("param"), self._masters)
        if self._oracle:
            self._oracle.parameter_map.fill(self._oracle.weight_parts(), weights)
            expected_losses = self._judge_gradients(when, batch, gradients, routing, self._oracle)
            self.baseline.parameter_map.fill(self.baseline.gradient_parts(), gradients)
        else:
            expected_losses = self.baseline.forward_backward(batch)
            self._assert_identical(f"{when} gradient", gradients, self.baseline.gradients())
            with on_every_rank():
                assert_identical(f"{when} losses", losses, expected_losses)
        for name, values in (("ours", losses), ("stock", expected_losses)):
            self.losses[name] += [values.mean().item()] if len(values) else []
        self._buffers = self.baseline.buffers()
        self._assert_buffers(f"{when} update", self.candidate)
        self._compare_updates(when)

    def finish(self) -> None:
        self.candidate.finish_gather()
        self._checked_weights("last weights")

    def _assert_buffers(self, what: str, job: Job) -> None:
        """An expert bias moves by the signs of counts, which the same routing makes the same."""
        for name, values in job.buffers().items():
            assert_identical(f"{what} of {name}", values, self._buffers[name])

    def _checked_weights(self, what: str) -> Tensor:
        weights = self.candidate.weights()
        self._assert_identical(what, weights, self._masters.to(self.candidate.run.model.dtype).float())
        return weights

    def _judge_gradients(self, when: str, batch: int, gradients: Tensor, routing: Routing, oracle: Job) -> Tensor:
        """Returns stock's losses."""
        stock_routing, exact_routing = Routing(routing), Routing(routing)
        with stock_routing.following(self.baseline), exact_routing.following(oracle):
            stock_losses = self.baseline.forward_backward(batch)
            oracle.forward_backward(batch)

        def judge(what: str, actual: Tensor, stock: Tensor, exact: Tensor, like: Tensor | None = None) -> None:
            allowed = allowed_training_error(stock, exact, self.candidate.run.model.dtype, like)
            error = rms(actual - exact)
            assert_share(f"{when} {what}: RMS error against stock in fp32", error, allowed, rule="training gradient")

        # Top-k is Megatron's own, so a token can flip only by as much as these logits err.
        logits = [seen.in_layout_of(oracle).logits() for seen in (routing, stock_routing, exact_routing)]
        with on_every_rank():
            for layer in logits[0]:
                judge(f"router logits of layer {layer}", *(by_layer[layer] for by_layer in logits))
        if logits[0]:
            evidence.current().count("routing flips", stock_routing.flips)
        ours, stock, exact = map(
            oracle.parameter_map.by_key, (gradients, self.baseline.gradients(), oracle.gradients())
        )
        for key in ours:
            # A bias is the weight of an input that is always 1, and a router's other inputs are normalized.
            weight = key.removesuffix("bias") + "weight"
            like = stock[weight] - exact[weight] if key.endswith("router.bias") else None
            judge(f"gradient of {key}", ours[key], stock[key], exact[key], like)
        return stock_losses

    def _compare_updates(self, when: str) -> None:
        taken, norm = self.candidate.step()
        stock_norms, get_stock_norm = [], self.baseline.optimizer.get_grad_norm

        # A norm summed in another order would clip by another factor, so it is judged apart and then shared.
        def shared_norm() -> float:
            stock_norms.append(float(get_stock_norm()))
            return stock_norms[0] if norm is None else norm

        with mock.patch.object(self.baseline.optimizer, "get_grad_norm", shared_norm):
            self.baseline.step()
        with on_every_rank():
            if not (taken and stock_norms) or norm is None:
                raise Mismatch(f"{when} an optimizer skipped a step with finite gradients")
            bound = self.baseline.parameter_map.size * tolerances.WORKING_ROUNDOFF * norm if self._oracle else 0.0
            assert_share(f"{when} gradient norm: error", abs(norm - stock_norms[0]), bound, rule="gradient norm")

        before, self._masters = self._masters, self.candidate.optimizer_state()
        expected = self.baseline.optimizer_state()
        if torch.equal(expected, before):
            raise Mismatch(f"{when} stock changed no master, so nothing was compared")
        if self._same_updates:
            self._assert_identical(f"{when} masters", self._masters, expected)
            for name in ("exp_avg", "exp_avg_sq") if self.candidate.run.optimizer == "adam" else ("momentum_buffer",):
                states = [job.optimizer_state(name) for job in (self.candidate, self.baseline)]
                self._assert_identical(f"{when} {name}", *states)
            return
        scale = before.abs() + (expected - before).abs().max()
        errors = self.baseline.parameter_map.by_key((self._masters - expected).abs() / scale)
        for key, error in errors.items():
            bound = tolerances.TRAINING_UPDATE_ROUNDINGS * tolerances.WORKING_ROUNDOFF
            what = f"{when} update of {key}: worst relative error"
            assert_share(what, error.max().item(), bound, rule="training update")

    def _assert_identical(self, what: str, actual: Tensor, expected: Tensor) -> None:
        by_key = self.baseline.parameter_map.by_key
        for (key, ours), theirs in zip(by_key(actual).items(), by_key(expected).values(), strict=True):
            assert_identical(f"{what} of {key}", ours, theirs)


@contextmanager
def on_every_rank() -> Iterator[None]:
    """For checks of what only this rank sees: if it alone stopped, the others would wait in the next collective."""
    message = None
    try:
        yield
    except Mismatch as mismatch:
        message = f"{mismatch} on rank {dist.get_rank()}"
    if first := next(filter(None, from_every_rank(message)), None):
        raise Mismatch(first)


def _among_replicas(model: Model, replicas: int) -> Model:
    """Megatron's `global_aux_loss` weighs less the more data-parallel ranks there are, and replicas must not count."""
    kinds, weights = (model.config.get(name) for name in ("moe_router_load_balancing_type", "moe_aux_loss_coeff"))
    if kinds is None or weights is None or "global_aux_loss" not in kinds:
        return model
    if isinstance(kinds, str):
        weights = weights * replicas
    else:
        weights = [w * (replicas if kind == "global_aux_loss" else 1) for kind, w in zip(kinds, weights, strict=True)]
    return replace(model, config={**model.config, "moe_aux_loss_coeff": weights})


def _in_fp32(run: Run) -> Run:
    if run.model.dtype == torch.float32:
        raise ValueError("options that change arithmetic are judged against fp32, so model.dtype must be a 16-bit type")
    model = replace(run.model, dtype=torch.float32)
    return replace(
        without_features(run), model=model, distributed=False, overlap=False, ddp_config={}, optimizer_config={}
    )
