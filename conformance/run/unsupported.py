"""A module's `UNSUPPORTED`: calls that the gate lists and does not make. docs/verifying/own-kernels.md describes it."""

import functools
import inspect
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import SkipTest

from torch import Tensor
from torch.utils._pytree import tree_leaves

import mindspeed_ref
from conformance.run import evidence

# A reason, the operator that it applies to, and a test of a call's arguments.
Rule = tuple[str, str, Callable[[SimpleNamespace], object]]

ARGUMENT_CHECKS = "argument checks"
_OPERATORS = [name for name in mindspeed_ref.__all__ if name.islower() and name != "compress_activations"]


class CaseLeftOut(SkipTest):
    """A search goes on to its next case. Any other contract ends here, unjudged."""


def _is_empty(call: SimpleNamespace) -> bool:
    return any(isinstance(leaf, Tensor) and not leaf.numel() for leaf in tree_leaves(vars(call)))


_KNOWN: dict[str, list[Rule]] = {
    ARGUMENT_CHECKS: [],
    "empty inputs": [("empty inputs", name, _is_empty) for name in _OPERATORS],
    "RMSNorm with a bias": [
        ("RMSNorm with a bias", "norm_linear", lambda call: call.norm == "rms" and call.norm_bias is not None)
    ],
}


def rules_of(module: ModuleType) -> list[Rule]:
    """Raises ValueError for a declaration that would otherwise be ignored."""
    entries, rules = getattr(module, "UNSUPPORTED", []), []
    if not isinstance(entries, (list, tuple)):
        raise ValueError(f"UNSUPPORTED must be a list, not {entries!r}")
    for entry in entries:
        match entry:
            case str() if entry in _KNOWN:
                rules += _KNOWN[entry]
            case (str(reason), str(name), applies) if name in _OPERATORS and callable(applies):
                rules.append((reason, name, applies))
            case _:
                raise ValueError(
                    f"UNSUPPORTED has {entry!r}, but an entry is one of {list(_KNOWN)}, or (reason, operator, "
                    f"function of the call) for one of {_OPERATORS}"
                )
    return rules


def guarded(module: ModuleType) -> ModuleType:
    """The module, with operators that raise `CaseLeftOut` in place of the calls that it declares."""
    if not (rules := rules_of(module)):
        return module
    view = ModuleType(module.__name__)
    vars(view)["__getattr__"] = functools.partial(getattr, module)
    for name in _OPERATORS:
        if hasattr(module, name):
            setattr(view, name, _guard(name, getattr(module, name), [rule for rule in rules if rule[1] == name]))
    return view


def note_unsupported(reason: str) -> None:
    listed = evidence.current().unsupported
    listed[reason] = listed.get(reason, 0) + 1


def _guard(name: str, operator: Callable[..., Any], rules: list[Rule]) -> Callable[..., Any]:
    signature = inspect.signature(getattr(mindspeed_ref, name))

    def call_if_supported(*arguments: Any, **keywords: Any) -> Any:
        bound = signature.bind(*arguments, **keywords)
        bound.apply_defaults()
        call, calls = SimpleNamespace(**bound.arguments), evidence.current().calls
        calls.setdefault(name, 0)
        for reason, _, applies in rules:
            if applies(call):
                note_unsupported(reason)
                raise CaseLeftOut(f"unsupported: {reason}")
        result = operator(*arguments, **keywords)
        calls[name] += not _is_empty(call)
        return result

    return call_if_supported
