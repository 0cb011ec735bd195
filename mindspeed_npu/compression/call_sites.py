"""What is learnt about a piece of code from one step to the next."""

from collections import defaultdict
from dataclasses import dataclass, field

from mindspeed_npu.backends.codec.tables import SymbolTable


def is_refresh_step(step: int) -> bool:
    """MindSpeed's schedule, for steps counted from 1 since this run began: the first three, then every hundredth."""
    return step <= 3 or step % 100 == 0


@dataclass
class CallSite:
    """One place where autograd saves a tensor. All of it is a hint: a wrong one costs size or time."""

    table: SymbolTable = field(default_factory=SymbolTable)
    # How many saves later, or earlier if negative, came the tensor that backward read after this one. Unlike a
    # position in the step, the distance is the same for every microbatch of every pipeline schedule.
    distance_to_next_read: int | None = None


class Region:
    """Code that runs under the hooks at every step. Its call sites are told apart by the order of their saves."""

    def __init__(self) -> None:
        self.step = 0
        self.sites: defaultdict[int, CallSite] = defaultdict(CallSite)

    def begin_step(self) -> None:
        self.step += 1
        if is_refresh_step(self.step):
            for site in list(self.sites.values()):
                site.table.refresh()
