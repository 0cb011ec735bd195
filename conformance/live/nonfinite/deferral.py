"""Puts off the look at what a module is handed, where its result would show any NaN or Inf in that.

Only on the CPU: of another device the host would learn too late that the result is not finite.
"""

import re
from collections.abc import Callable, Iterable

from torch import Tensor
from torch.nn import Module

from conformance.live.nonfinite.sights import is_altered
from conformance.locate import Glance

_SPREADING = re.compile(r"(Linear|Norm|Conv)(\dd)?$")


class Deferral:
    """`look` gets each tensor that has to be looked at after all, with its tap and its moment."""

    def __init__(self, modules: Iterable[Module], look: Callable[[Glance, Tensor, int], None]) -> None:
        self._spreading = {id(each) for each in modules if not each._modules and _SPREADING.search(type(each).__name__)}
        self._look = look
        self._held: list[tuple[Glance, Tensor, int, int]] = []
        self._has_finite_result = False

    def holds(self, tap: Glance, tensor: Tensor, moment: int) -> bool:
        module = tap.owner.module
        if id(module) not in self._spreading or not tensor.is_cpu or tensor.is_inference() or is_altered(module):
            return False
        self._held.append((tap, tensor, moment, tensor._version))
        return True

    def precedes(self, tap: Glance, is_result: bool) -> None:
        """To be called before each tap. Any but the module's results end its turn."""
        if self._held:
            held = self._held[0][0]
            is_same = held.owner is tap.owner and held.phase == tap.phase
            if not is_same or (self._has_finite_result and not is_result):
                self.end_turn()
            else:
                self._has_finite_result |= is_result

    def end_turn(self) -> None:
        if self._has_finite_result:
            self._held.clear()
        self.catch_up()

    def catch_up(self) -> None:
        """To be called before anything that is not finite is judged."""
        held, self._held, self._has_finite_result = self._held, [], False
        for tap, tensor, moment, version in held:
            # Otherwise it is no longer what the module was handed.
            if tensor._version == version:
                self._look(tap, tensor, moment)
