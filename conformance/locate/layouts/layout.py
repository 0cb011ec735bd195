"""A model's activations, weights and gradients, as pieces of what one rank would have under stock's names."""

import math
from collections.abc import Iterable, Iterator
from functools import cached_property

from torch import Tensor
from torch.nn import Module

from conformance.locate.layouts import dtensors
from conformance.locate.layouts.grid import data_parallel_wrappers, grid_of, place_in_world
from conformance.locate.layouts.placement import Piece, Sharding, piece_of, within
from conformance.locate.layouts.plain import Plain
from conformance.locate.layouts.slots import Slots
from conformance.locate.layouts.transformer import Transformer, is_zigzag
from conformance.locate.layouts.weights import Block, Shard, blocks, own_shards
from conformance.locate.names import Model, NamedParameter, chunks, is_a, modules, parameters
from conformance.locate.order import Ran
from conformance.locate.points import Phase, Point
from conformance.locate.stock import StockNames
from conformance.locate.taps import Tap

GRADIENT = "gradient of "


class Layout:
    """Nothing is collective. The parallelism is read on first use, so the model may still be wrapped until then."""

    def __init__(self, model: Model) -> None:
        self._chunks, self._modules, self._names = chunks(model), modules(model), StockNames(model)
        self._parameters = parameters(model)
        self._roots = {named.stage: named.module for named in self._modules if not named.name}
        self._forward: dict[tuple[int, str, str, int], tuple[int, Sharding | None]] = {}
        self._blocks: dict[tuple[int, str, str], list[Block]] = {}

    @cached_property
    def key(self) -> str:
        """Runs with equal keys hold the same activations on each rank."""
        model = self._slots
        sizes = {name: axis.size for name, axis in zip(model.grid._fields, model.grid[:-1], strict=False)}
        config = next(filter(None, map(model.transformer_config, self._modules)), None)
        if getattr(config, "num_moe_experts", None):
            slices = (model.tensor_parallel(named).size for named in self._modules if model.moe_layer(named))
            sizes["expert_tp"] = next(slices, sizes["expert_tp"])
        else:
            del sizes["expert_tp"]
        if model.grid.gradient_scale is None:
            # With no wrapper, that the ranks share out the samples is only a guess.
            del sizes["dp"]
        words = [f"{name.upper().replace('_', ' ')} {size}" for name, size in sizes.items() if size > 1]
        words += ["SP"] if sizes["tp"] > 1 and getattr(config, "sequence_parallel", False) else []
        if sizes["cp"] > 1 and not is_zigzag(config):
            words.append(str(getattr(config, "context_parallel_algo", None)))
        if sizes["pp"] > 1:
            words.append(f"chunks from layer {' and '.join(map(str, self._roots))}")
        ranks = place_in_world().size
        return ", ".join([f"{ranks} rank{'s' * (ranks > 1)}", *words])

    def sequences(self, ran: Iterable[Ran]) -> list[Ran]:
        """`Taps.sequences()`, under the names that pieces have."""
        return [(stage, [own for point in points if (own := self._point(point, stage))]) for stage, points in ran]

    def of_tap(self, tap: Tap, tensor: Tensor) -> Piece | None:
        """To be called for every tap, in order. None if other runs have no such tensor, or another of that name."""
        owner, name = tap.owner, tap.point.tensor.removeprefix(f"{GRADIENT}the ")
        rules = self._transformer if self._slots.transformer_config(owner) else self._plain
        key = owner.stage, owner.name, name, tap.point.call
        tensor = self._transformer.viewed(owner, name, tensor) if rules is self._transformer else tensor
        if tap.point.phase != Phase.BACKWARD:
            sharding = rules.sharding(owner, name, tensor)
            self._forward[key] = tensor.dim(), sharding
        else:
            dims, sharding = self._forward.get(key, (0, None))
            sharding = rules.of_gradient(owner, sharding, tensor) if sharding and dims == tensor.dim() else None
            scale = self._slots.grid.gradient_scale
            sharding = sharding._replace(scale=sharding.scale * scale) if sharding and scale else None
        point = self._point(tap.point, owner.stage)
        return point and piece_of(point, dtensors.local(tensor), sharding)

    def weights(self) -> Iterator[Piece]:
        """Where Megatron gathers parameters during the next forward pass, only this rank's shard is current."""
        for parameter in self._current():
            shard = self._shards.get(parameter.parameter)
            own = shard.elements if shard and shard.gathered_late else None
            yield from self._pieces(parameter, parameter.parameter.detach(), Phase.WEIGHTS, own)

    def gradients(self) -> Iterator[Piece]:
        """After they have been reduced. Megatron's distributed optimizer reduces only this rank's shard."""
        for parameter in self._current():
            gradient = getattr(parameter.parameter, "main_grad", parameter.parameter.grad)
            if gradient is not None and parameter.parameter.requires_grad:
                shard = self._shards.get(parameter.parameter)
                yield from self._pieces(parameter, gradient.detach(), Phase.GRADIENTS, shard and shard.elements)

    def of_parameter(self, parameter: NamedParameter, values: Tensor) -> list[Piece]:
        """Views of any contiguous tensor that has the parameter's shape."""
        return list(self._pieces(parameter, values, Phase.WEIGHTS, None))

    @cached_property
    def _wrappers(self) -> list[Module]:
        return data_parallel_wrappers(self._chunks)

    @cached_property
    def _slots(self) -> Slots:
        sharded = [parameter.parameter for parameter in self._current() if dtensors.is_dtensor(parameter.parameter)]
        return Slots(self._modules, grid_of(self._chunks, self._wrappers, sharded))

    @cached_property
    def _shards(self) -> dict[Tensor, Shard]:
        return own_shards(self._wrappers)

    @cached_property
    def _transformer(self) -> Transformer:
        return Transformer(self._slots)

    @cached_property
    def _plain(self) -> Plain:
        return Plain(self._slots, self._modules)

    def _point(self, point: Point, stage: int) -> Point | None:
        """Every pipeline stage may be handed the batch, and multi-token prediction embeds it again in the last."""
        is_target = point.phase == Phase.DATA and point.tensor.endswith((" labels", " loss_mask"))
        is_data = point.phase == Phase.DATA or point.module.partition(".")[0] == "embedding"
        is_copy = is_data and vars(self._roots[stage]).get("post_process" if is_target else "pre_process") is False
        return None if is_copy else self._names.of(point)

    def _current(self) -> list[NamedParameter]:
        """A module may get new parameters. Those that FSDP gathers for a while are not what the optimizer updates."""
        for index, (owner, name, known) in enumerate(self._parameters):
            now = owner.module._parameters.get(name)
            if now is not None and now is not known and dtensors.mesh_dims(now) >= dtensors.mesh_dims(known):
                self._parameters[index] = NamedParameter(owner, name, now)
        return self._parameters

    def _pieces(self, parameter: NamedParameter, values: Tensor, phase: Phase, own: range | None) -> Iterator[Piece]:
        for block in self._blocks_of(parameter, values):
            point = Point(phase, block.module, GRADIENT + block.name if phase == Phase.GRADIENTS else block.name)
            point, local = self._names.of(point) or point, dtensors.local(values)
            size = math.prod(block.shape)
            if block.transposed:
                local = local.reshape(-1)[block.start : block.start + size].view(block.shape).T
            piece = piece_of(point, local, block.sharding)
            if piece.placement is None:
                # As a whole of its own, it can only meet the same rank's in the same layout.
                apart = point._replace(tensor=f"{point.tensor} on rank {place_in_world().rank} of {self.key}")
                piece = piece_of(apart, local, Sharding())
            if own is not None:
                run = range(max(own.start - block.start, 0), min(own.stop - block.start, size))
                yield from within(piece, block.shape, run, block.transposed)
            elif piece.values.numel():
                yield piece

    def _blocks_of(self, parameter: NamedParameter, values: Tensor) -> list[Block]:
        owner, name, _ = parameter
        if dtensors.is_dtensor(values):
            return [Block(owner.name, name, 0, (), False, dtensors.sharding(values))]
        key = owner.stage, owner.name, name
        if key not in self._blocks:
            is_flat = any(is_a(wrapper, "FullyShardedDataParallel") for wrapper in self._wrappers)
            found = blocks(parameter, self._slots)
            self._blocks[key] = [block._replace(sharding=None) if is_flat else block for block in found]
        return self._blocks[key]
