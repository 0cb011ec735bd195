"""Which axis of an activation holds the samples, in a model that we know nothing about."""

from torch import Tensor

from conformance.locate.names import Named
from conformance.locate.points import INPUT, OUTPUT


class Samples:
    """The first, unless something speaks against it."""

    def __init__(self, modules: list[Named]) -> None:
        self._is_batch_first = all(vars(named.module).get("batch_first", True) for named in modules)
        self._in_torchs_transformer: set[str] = set()
        for named in modules:
            is_torchs = type(named.module).__module__ == "torch.nn.modules.transformer"
            if is_torchs or _parent(named.name) in self._in_torchs_transformer:
                self._in_torchs_transformer.add(named.name)
        # The length of the first axis of each module's latest input.
        self._rows: dict[str, int] = {}

    def axis(self, owner: Named, name: str, tensor: Tensor) -> int | None:
        # A mean over a microbatch is weighted in ways that we cannot see.
        if not tensor.dim():
            return None
        if name == INPUT:
            self._rows[owner.name] = tensor.shape[0]
        says_where = "batch_first" in vars(owner.module)
        # A recurrent state has its layers first either way.
        if says_where and name not in (INPUT, OUTPUT):
            return None
        if not self._is_batch_first:
            is_known = says_where or owner.name in self._in_torchs_transformer
            if is_known and tensor.dim() == 3 and name in (INPUT, OUTPUT):
                return 0 if vars(owner.module).get("batch_first") else 1
            return None
        if tensor.dim() > 2 and tensor.shape[0] % (self._rows.get("") or 1):
            return None
        # One activation function may serve every expert that has tokens, and then its nth call has no fixed meaning.
        is_shared = not owner.module._parameters and not owner.module._modules
        return None if is_shared and tensor.shape[0] % (self._rows.get(_parent(owner.name)) or 1) else 0


def _parent(name: str) -> str:
    return name.rpartition(".")[0]
