"""How the tensors between the modules of any model are split. Their first axis is taken to hold the samples."""

from torch import Tensor

from conformance.locate.layouts import dtensors, slots
from conformance.locate.layouts.placement import Sharding
from conformance.locate.layouts.slots import Slots
from conformance.locate.names import Named
from conformance.locate.points import INPUT, OUTPUT


class Plain:
    """Under tensor parallelism a plain tensor does not say how it is split, so the last one that did speaks for it."""

    def __init__(self, model: Slots) -> None:
        self._model, self._grid = model, model.grid
        self._whole = Sharding(samples=0, data=str(self._grid.dp.rank))
        self._stream, self._stream_shape = self._whole, tuple[int, ...]()
        # Between a linear that splits its features and the one that sums over them.
        self._is_split = False

    def sharding(self, owner: Named, name: str, tensor: Tensor) -> Sharding | None:
        # A mean over a microbatch is weighted in ways that we cannot see.
        if not tensor.dim() or self._grid.cp.size > 1:
            return None
        if self._grid.tp.size == 1 and not dtensors.is_dtensor(tensor):
            return self._whole
        if not owner.name and name.startswith(INPUT):
            self._stream, self._is_split = self._whole, False
        shape = tuple(dtensors.local(tensor).shape)
        if (stated := self._stated(owner, name, tensor)) is not None:
            if name == OUTPUT:
                self._is_split = any(cut.size > 1 and cut.axis in (-1, len(shape) - 1) for cut in stated.cuts)
                if not self._is_split and stated.addend is None:
                    self._stream, self._stream_shape = stated, shape
            return stated
        if _is_parallel(owner):
            if name != INPUT:
                return None
        elif self._is_split:
            return None
        is_cut = any(cut.size > 1 for cut in self._stream.cuts) and tensor.is_floating_point()
        return self._whole if not is_cut else self._stream if shape == self._stream_shape else None

    def of_gradient(self, owner: Named, sharding: Sharding) -> Sharding:
        return sharding

    def of_dtensor(self, spec: dtensors.Spec) -> Sharding | None:
        found = dtensors.sharding(spec)
        return found and found._replace(samples=0, data=self._whole.data)

    def _stated(self, owner: Named, name: str, tensor: Tensor) -> Sharding | None:
        if (spec := dtensors.spec_of(tensor)) is not None:
            return self.of_dtensor(spec)
        module, tp, role = owner.module, self._grid.tp, slots.role(owner.module)
        features = self._whole._replace(cuts=(tp.cut(-1, self._model.halves(owner)),))
        if name in (INPUT, OUTPUT) and _is_parallel(owner):
            sizes = ("out_features", "output_size") if name == OUTPUT else ("in_features", "input_size")
            if any(getattr(module, size, None) == tensor.shape[-1] * tp.size for size in sizes):
                return features
        if role and (name == OUTPUT or (role, name) == (slots.COLUMN, INPUT)):
            is_scattered = getattr(module, "sequence_parallel", False) and (role, name) != (slots.COLUMN, OUTPUT)
            return self._whole._replace(cuts=(tp.cut(0),) if is_scattered else ())
        return None


def _is_parallel(owner: Named) -> bool:
    weight = owner.module._parameters.get("weight")
    return slots.role(owner.module) is not None or (weight is not None and dtensors.is_dtensor(weight))
