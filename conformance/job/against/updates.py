"""The training rule for weights. Stock's optimizer follows MindSpeed's gradients, and the weights must be its masters'.

Only weights decide, since a feature may keep masters and moments in any form. Where those can be read, they explain.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from conformance import tolerances
from conformance.job.against.launches import learning_rate
from conformance.job.against.records import Model, Record
from conformance.job.against.symptom import Symptom
from conformance.job.spec import Spec

MASTER = "param"


@dataclass(frozen=True)
class State:
    """An optimizer's, as wholes: the masters, and after a step its moments."""

    tensors: Mapping[str, Tensor]
    steps: int = 0
    # MindSpeed's own after that step, if it could be read. A step's error may reach no weight until a later one.
    theirs: Mapping[str, Tensor] = field(default_factory=dict)

    def with_masters(self, masters: Tensor) -> "State":
        return State({**self.tensors, MASTER: masters}, self.steps, {**self.theirs, MASTER: masters})


class Updates:
    def __init__(self, job: Spec, model: Model) -> None:
        self._job, self._model, self._dtype = job, model, getattr(torch, job.dtype)
        self._rate = learning_rate(job)
        # Weights that are within the bound, and not the nearest to stock's master.
        self.last_bits = 0

    def unequal(self, flats: Sequence[Tensor], whole: Tensor, expected: str, what: str = "") -> Symptom | None:
        return self._outside(flats, whole, whole, whole, expected, what)

    def gradient_norm(self, gradients: Tensor, records: Sequence[Record]) -> Symptom | None:
        norm = gradients.double().norm().item()
        for rank, record in enumerate(records):
            # A rank without parameters has none, and Megatron takes none unless it clips.
            theirs = record.facts["norm"] if self._job.update["clip_grad"] else None
            if theirs is not None and not abs(theirs - norm) <= self._model.size * tolerances.WORKING_ROUNDOFF * norm:
                expected = f"{norm:.6g}, that of its own gradients"
                return Symptom("norm", "the gradient norm is wrong", expected, f"{theirs:.6g}", rank, None, "norm")
        return None

    def judge(self, state: State, gradients: Tensor, records: Sequence[Record]) -> tuple[State | None, list[Symptom]]:
        """Returns the state to go on from: None if it has parted from stock's, and cannot be read."""
        # A norm summed in another order would clip by another factor, so it is judged apart and then shared.
        norm = max(record.facts["norm"] or 0.0 for record in records)
        if limit := self._job.update["clip_grad"]:
            gradients = gradients * min(limit / (norm + 1e-6), 1.0)
        flats, stepped = [record.tensors["weights"] for record in records], self._stepped(state, gradients)
        before, after = (self._seen(records, when, stepped) for when in ("before", "after"))
        if not (wrong := self._misrounded(flats, state, stepped)):
            self.last_bits += int((self._model.whole(flats) != self._rounded(stepped.tensors[MASTER])).sum())
            return replace(stepped, theirs=after), []
        found = []
        if before and (stale := self._stale(records, state)):
            found.append(replace(stale, got=f"{stale.got}. After the step, {wrong.got}"))
            state = State(before, state.steps)
            is_finite = all(values.isfinite().all() for values in before.values())
            wrong = self._misrounded(flats, state, self._stepped(state, gradients)) if is_finite else None
        if wrong:
            found.append(replace(wrong, cause="update", title="the optimizer's step gives wrong weights"))
        return State(after, stepped.steps) if after else None, found

    def _stepped(self, state: State, gradients: Tensor) -> State:
        """Megatron's optimizers are torch's. It decays no vector."""
        settings = self._job.update
        masters = {key: values.clone() for key, values in self._model.by_key(state.tensors[MASTER]).items()}
        groups = [
            {
                "params": [master],
                "weight_decay": settings.get("weight_decay", 0.01) * (master.dim() > 1 and not key.endswith("bias")),
            }
            for key, master in masters.items()
        ]
        optimizer: torch.optim.Optimizer
        if self._job.optimizer == "sgd":
            optimizer = torch.optim.SGD(groups, self._rate, momentum=settings.get("sgd_momentum", 0.9))
        else:
            betas = settings.get("adam_beta1", 0.9), settings.get("adam_beta2", 0.999)
            optimizer = torch.optim.AdamW(groups, self._rate, betas, settings.get("adam_eps", 1e-8))
        moments = {name: self._model.by_key(whole.clone()) for name, whole in state.tensors.items() if name != MASTER}
        for key, gradient in self._model.by_key(gradients).items():
            masters[key].grad = gradient
            if moments:
                own = {name: by_key[key] for name, by_key in moments.items()}
                optimizer.state[masters[key]] = {**own, "step": torch.tensor(float(state.steps))}
        optimizer.step()
        states = [{**optimizer.state[master], MASTER: master} for master in masters.values()]
        names = [name for name in states[0] if name != "step"]
        return State({name: torch.cat([each[name].flatten() for each in states]) for name in names}, state.steps + 1)

    def _misrounded(self, flats: Sequence[Tensor], before: State, after: State) -> Symptom | None:
        masters = after.tensors[MASTER]
        room = _room(masters.abs() + (masters - before.tensors[MASTER]).abs().max(), after.steps)
        nearest, least, most = map(self._rounded, (masters, masters - room, masters + room))
        return self._outside(flats, nearest, least, most, "stock's update from the same state and gradients", "")

    def _stale(self, records: Sequence[Record], state: State) -> Symptom | None:
        for name, whole in {**state.tensors, **state.theirs}.items():
            flats = [record.tensors[f"before {name}"] for record in records]
            room = _room(whole.abs() + (self._rate if name == MASTER else whole.abs().max()), state.steps + 1)
            what, expected = (
                f"{'master' if name == MASTER else name} of ",
                "the state that the last step or the load left",
            )
            if found := self._outside(flats, whole, whole - room, whole + room, expected, what):
                return replace(found, cause=f"state {name}", title="the optimizer steps from a wrong state")
        return None

    def _seen(self, records: Sequence[Record], when: str, like: State) -> dict[str, Tensor]:
        if not all(f"{when} {name}" in record.tensors for name in like.tensors for record in records):
            return {}
        return {name: self._model.whole([each.tensors[f"{when} {name}"] for each in records]) for name in like.tensors}

    def _rounded(self, masters: Tensor) -> Tensor:
        return masters.to(self._dtype).float()

    def _outside(
        self, flats: Sequence[Tensor], whole: Tensor, least: Tensor, most: Tensor, expected: str, what: str
    ) -> Symptom | None:
        """Names the lowest rank that has a wrong element, and counts those of all ranks."""
        wrong, special, first = (
            torch.zeros(len(whole), dtype=torch.bool),
            torch.zeros(len(whole), dtype=torch.bool),
            None,
        )
        for rank, flat in enumerate(flats):
            positions = self._model.positions(rank, flat)
            differs = ~((least[positions] <= flat) & (flat <= most[positions]))
            differs &= ~(flat.isnan() & whole[positions].isnan())
            wrong[positions[differs]], special[positions[differs & ~flat.isfinite()]] = True, True
            if first is None and differs.any():
                index = int(differs.int().argmax())
                first = rank, int(positions[index]), flat[index].item()
        if first is None:
            return None
        rank, position, value = first
        module, _, name = self._model.key_at(position).rpartition(".")
        noun = f"values of {what.removesuffix(' of ')}" if "_" in what else f"{what[:-4] or 'weight'}s"
        got = f"{int(wrong.sum()):,} of {len(whole):,} {noun} differ"
        got += f", {int(special.sum()):,} of them NaN or Inf" if special.any() else ""
        got += f"; the first is {value:.8g} for {whole[position]:.8g}"
        return Symptom(noun, f"the {noun} are wrong", expected, got, rank, module, what + name)


def _room(scale: Tensor, steps: int) -> Tensor:
    """Stock's masters are never reset to MindSpeed's, so the steps' errors add up."""
    return steps * tolerances.TRAINING_UPDATE_ROUNDINGS * tolerances.WORKING_ROUNDOFF * scale
