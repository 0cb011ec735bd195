"""Brings the auxiliary losses into the logs of Megatron's training loop."""

from importlib import import_module
from types import SimpleNamespace
from typing import Any

from mindspeed_npu.megatron import active
from mindspeed_npu.megatron.features import Options
from mindspeed_npu.megatron.flags.router import has_experts
from mindspeed_npu.megatron.patching import LOOP
from mindspeed_npu.megatron.protocols import Function
from mindspeed_npu.megatron.protocols.config import Config
from mindspeed_npu.megatron.router import balance
from mindspeed_npu.megatron.versions import router as by_release

_NO_WRITER = SimpleNamespace(add_scalar=lambda *_: None)


def reporting(report: Function) -> Function:
    def call(*args: object, **kwargs: object) -> object:
        return report(*args, **prepare(kwargs, active.options(), import_module(LOOP).get_args()))

    return call


def prepare(keywords: dict[str, Any], options: Options, config: Config) -> dict[str, Any]:
    """The keywords for Megatron's report, in place of the loop's."""
    names = list(dict.fromkeys([*(keywords.get("track_names") or ()), *balance.coefficients(options, config)]))
    # A stage without a router must reduce as the others do: it may be the one that prints.
    for name in names:
        if name in (balance.EXPERTS, balance.DEVICES, balance.MESSAGES, "seq_load_balancing_loss"):
            by_release.open_log(name, config)
    # 0.12 prints a loss only if it also writes it to TensorBoard.
    changes = {"track_names": names, "writer": keywords.get("writer") or _NO_WRITER}
    # The mean is over the sum of this list. Only later releases are told of multi-token prediction's layers.
    noops, untold = options.noops(), 0 if "mtp_num_layers" in keywords else config.mtp_num_layers or 0
    if noops or untold:
        real = [kind for layer, kind in enumerate(has_experts(config)) if layer not in noops]
        changes["moe_layer_freq"] = real + [1] * untold
    return keywords | changes
