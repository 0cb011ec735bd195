"""Keeps what passes between a model's modules in one batch. Given a leader's values, the model goes on from those."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from conformance import locate, tolerances
from conformance.job.against.records import LOGITS, ROUTING_MAP, Seen, Site, stock_name
from conformance.job.spec import Spec
from conformance.locate import INPUT, OUTPUT, Phase, Point
from conformance.locate.graph import in_backward

# Where two implementations of a model hand on the same tensors.
_TAPPED = re.compile(
    r"|embedding|output_layer|mtp\.layers\.\d+\.eh_proj|(decoder\.)?final_layernorm"
    r"|(decoder\.layers\.\d+|mtp\.layers\.\d+\.\w+_layer)"
    r"(\.(input_layernorm|pre_mlp_layernorm|self_attention(\.(linear_qkv|core_attention|linear_proj))?"
    r"|mlp(\.(linear_fc1|linear_fc2|router))?))?"
)


class Passes:
    def __init__(self, models: Sequence[torch.nn.Module], job: Spec) -> None:
        self.leader: Mapping[Site, Tensor] = {}
        self._job, self._seen, self._names = job, Seen(), locate.StockNames(models)
        self._routed: Counter[str] = Counter()
        # The modules that ran without a graph in this batch, and those of them that then ran with one.
        self._ungraphed, self._rerun = set[str](), set[str]()
        # MTP's copy in the last stage would be taken for the first stage's.
        named = locate.modules(models)
        self._copies = {each.stage for each in named if not each.name and not each.module.pre_process}
        self.taps = locate.Taps(models, self._tapped, only=lambda named: bool(_TAPPED.fullmatch(named.name)))
        self.routers: dict[str, Any] = {
            stock_name(named.name): named.module for named in locate.modules(models) if hasattr(named.module, "routing")
        }
        for name, router in self.routers.items():
            router.routing = partial(self._route, name, router.routing)

    def take(self, loss_scale: float = 1) -> Seen:
        """What was seen since the last call."""
        seen, self._seen = self._seen, {}
        for each in (self._routed, self._ungraphed, self._rerun):
            each.clear()
        self.taps.next_step()
        return {
            site: values.cpu().float() / (loss_scale if site.point.phase == Phase.BACKWARD else 1)
            for site, values in seen.items()
        }

    def biases(self) -> dict[str, Tensor]:
        found = {name: getattr(router, "expert_bias", None) for name, router in self.routers.items()}
        return {name: bias.detach().cpu().float().clone() for name, bias in found.items() if bias is not None}

    def _tapped(self, tap: "locate.Tap", tensor: Tensor) -> Tensor | None:
        if not (point := self._names.of(tap.point)) or not tensor.is_floating_point() or not tensor.numel():
            return None
        # An activation is no module, and only what it hands on tells its error from the next linear's.
        if point.kind == INPUT and not point.module.endswith("linear_fc2"):
            return None
        if point.module == "embedding" and tap.owner.stage in self._copies:
            return None
        if self._is_rerun(tap.owner.name, tensor if point.tensor in (INPUT, OUTPUT) else None):
            return None
        return self._note(Site(point._replace(module=stock_name(point.module)), tap.microbatch), tensor)

    def _is_rerun(self, module: str, activation: Tensor | None) -> bool:
        """A schedule that recomputes outside autograd does so amid other microbatches, so it is of no known one."""
        if activation is not None and not activation.requires_grad:
            self._ungraphed.add(module)
            return False
        if activation is not None and module in self._ungraphed:
            self._rerun.add(module)
        return module in self._rerun

    def _note(self, site: Site, tensor: Tensor) -> Tensor | None:
        # It stays on the device: a copy to the host would wait for its streams, and so hide a race.
        kept = tensor.detach().clone()
        is_by_token = site.point.module in self.routers and kept.dim() == 2
        self._seen[site] = kept.unflatten(0, (-1, self._job.microbatch_size)) if is_by_token else kept
        leading = self.leader.get(site)
        return None if leading is None else leading.to(tensor.dtype).view(tensor.shape)

    def _route(self, name: str, routing: Callable[..., Any], logits: Tensor, *args: object, **kwargs: object) -> object:
        """A token near a tie may choose differently, and would swamp all else. So stock routes the leader's logits."""
        if in_backward() or self._is_rerun(f"{name}.routing", logits):
            return routing(logits, *args, **kwargs)
        sites = [Site(Point(Phase.FORWARD, name, what), self._routed[name]) for what in (LOGITS, ROUTING_MAP)]
        self._routed[name] += 1
        if (leading := self._note(sites[0], logits)) is not None:
            logits = leading + (logits - logits.detach())
        chosen = self.leader.get(sites[1])
        topk = torch.topk if chosen is None else partial(self._topk, torch.topk, chosen.flatten(0, 1))
        with mock.patch.object(torch, "topk", topk):
            result = routing(logits, *args, **kwargs)
        self._seen[sites[1]] = result[1].clone().unflatten(0, (-1, self._job.microbatch_size))
        return result

    def _topk(
        self, topk: Callable[..., Any], chosen: Tensor, scores: Tensor, k: int, dim: int = -1, **kwargs: object
    ) -> object:
        """Breaks ties, of experts or of their groups, as the leader did. A clear choice stays stock's own."""
        if scores.dim() != 2 or len(scores) != len(chosen) or chosen.shape[1] % scores.shape[1]:
            return topk(scores, k, dim, **kwargs)
        favoured = chosen.unflatten(1, (scores.shape[1], -1)).amax(2)
        size = scores.detach().nan_to_num(neginf=0).abs().amax(1, keepdim=True).float()
        room = tolerances.ROUTING_TIE_ROUNDOFFS * tolerances.unit_roundoff(torch.bfloat16) * size
        indices = topk(scores.detach().float() + favoured * room, k, dim, **kwargs)[1]
        return scores.gather(dim, indices), indices
