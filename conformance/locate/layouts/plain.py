"""How the tensors between the modules of any model are split."""

from torch import Tensor

from conformance.locate.layouts import dtensors, slots
from conformance.locate.layouts.placement import Sharding
from conformance.locate.layouts.samples import Samples
from conformance.locate.layouts.slots import Slots
from conformance.locate.names import Named
from conformance.locate.points import INPUT, OUTPUT


class Plain:
    """Under tensor parallelism a plain tensor does not say how it is split, so the last one that did speaks for it."""

    def __init__(self, model: Slots, modules: list[Named]) -> None:
        self._model, self._grid, self._samples = model, model.grid, Samples(modules)
        self._whole = Sharding(data=str(self._grid.dp.rank))
        self._stream, self._stream_shape = self._whole, tuple[int, ...]()
        # Between a linear that splits its features and the one that sums over them.
        self._is_split = False

    def sharding(self, owner: Named, name: str, tensor: Tensor) -> Sharding | None:
        samples = self._samples.axis(owner, name, tensor)
        found = self._split(owner, name, tensor) if tensor.dim() and self._grid.cp.size == 1 else None
        return None if found is None or samples is None else found._replace(samples=samples)

    def of_gradient(self, owner: Named, sharding: Sharding, gradient: Tensor) -> Sharding | None:
        if not dtensors.is_dtensor(gradient):
            # Another microbatch may have had another length.
            return sharding._replace(whole=None, addend=None)
        found = dtensors.sharding(gradient)
        return found and found._replace(samples=sharding.samples, data=sharding.data)

    def _split(self, owner: Named, name: str, tensor: Tensor) -> Sharding | None:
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

    def _stated(self, owner: Named, name: str, tensor: Tensor) -> Sharding | None:
        if (spec := dtensors.spec_of(tensor)) is not None:
            found = dtensors.sharding(spec)
            return found and found._replace(data=self._whole.data)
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
