"""Faults in the codec and in the compression of activations."""

from conformance.faults.fault import Faults

fault = Faults("compression", "compression")

FAULTS = (
    fault(
        "layer-needs-a-gradient",
        "a compressed layer raises whenever it runs without gradients",
        {
            "megatron/compression.py": {
                "self.last_input_id = id(hidden_states)": "self.last_input_id = id(hidden_states); "
                "self._forward(hidden_states, *args, **kwargs)[0].register_hook(lambda grad: None)"
            }
        },
        "test_megatron.py::test_training_is_stocks_under_every_recompute",
    ),
    fault(
        "layer-needs-the-training-loop",
        "a compressed layer reads a field that only Megatron's schedules set",
        {
            "megatron/compression.py": {
                'getattr(self._layer, "current_microbatch", 0)': "self._layer.current_microbatch"
            }
        },
        "test_megatron.py::test_live_memory_shrinks_as_reported",
        raises="AttributeError",
    ),
    fault(
        "switched-off-layers-compress",
        "a boolean is compared with a word, so compression is on where it was not asked for",
        {
            "megatron/compression.py": {
                "compresses_layer(layer.layer_number)": 'compresses_layer(layer.layer_number) != "no"'
            }
        },
        "test_megatron.py::test_layers_are_chosen_by_their_global_numbers",
    ),
    fault(
        "held-tensor-is-wiped",
        "a saved tensor loses its values while something else still holds it",
        {
            "compression/saved.py": {
                "not any(kept.is_original for kept in tensors)": "True",
                "count_holders(self.address) == len(tensors) + 1": "True",
                "view.kept.tensor.new_empty(0)": "view.kept.tensor.data.zero_().new_empty(0)",
            }
        },
        "test_activations.py::test_weights_and_held_tensors_are_left_alone",
    ),
    fault(
        "transposed-weight-is-an-activation",
        "a view of a weight is taken for an activation",
        {"compression/activations.py": {" and (tensor._base is None or not is_weight(tensor._base))": ""}},
        "test_activations.py::test_weights_and_held_tensors_are_left_alone",
    ),
    fault(
        "compression-never-starts",
        "the size threshold is so high that nothing is compressed",
        {"compression/activations.py": {"storage.nbytes() >= _MIN_BYTES": "storage.nbytes() >= _MIN_BYTES << 20"}},
        "test_activations.py::test_saved_memory_shrinks_as_reported",
    ),
    fault(
        "restored-view-loses-its-offset",
        "a saved slice comes back from the start of its storage",
        {"compression/saved.py": {"as_strided(*view.geometry)": "as_strided(*view.geometry[:2])"}},
        "test_activations.py::test_gradients_are_stocks",
    ),
    fault(
        "change-in-place-goes-unnoticed",
        "backward runs on a saved tensor that has been overwritten",
        {"compression/activations.py": {"saved.check_unchanged()": "pass"}},
        "test_activations.py::test_a_change_in_place_raises_as_in_stock",
    ),
    fault(
        "each-read-gives-a-new-tensor",
        "a gradient that lands on one read of a saved leaf is missing from the next",
        {"autograd/originals.py": {"kept.pop(0)._in_place_of(tensor)": "tensor"}},
        "test_saved_tensors.py::test_backward_cannot_tell",
    ),
    fault(
        "negative-zero-loses-its-sign",
        "a strided tensor is copied by arithmetic, which changes -0.0 and NaN payloads",
        {"compression/tensors.py": {".contiguous().view(tensor.dtype)": ".contiguous().view(tensor.dtype) + 0"}},
        "test_codec.py::test_every_bit_returns",
    ),
    fault(
        "checksum-is-not-checked",
        "a damaged file decodes to wrong values",
        {"compression/container.py": {"_CHECKSUM.unpack_from(data, len(body)) != (zlib.crc32(body),)": "False"}},
        "test_format.py::test_every_cut_and_every_flipped_bit_is_refused",
    ),
    fault(
        "far-exponents-are-trimmed-away",
        "the pool of rare exponents is cut one byte short, and a spare one",
        {"backends/codec/portable.py": {"far[: far_count + 1]": "torch.cat([far[: far_count - 1], far[-2:]])"}},
        "test_codec.py::test_every_bit_returns",
    ),
    fault(
        "nearly-widened-values-lose-their-lower-halves",
        "only the first tile is asked whether fp32 was cast up from bf16",
        {"backends/codec/portable.py": {"extra.view(torch.int32).any()": "extra[:TILE].view(torch.int32).any()"}},
        "test_codec.py::test_every_bit_returns",
    ),
    fault(
        "zeros-have-no-code",
        "every zero after a ReLU takes the longest form",
        {"backends/codec/lookups.py": {"nonzero >= DENSE": "nonzero >= 0"}},
        "test_tiles.py::test_common_data_shrinks",
    ),
    fault(
        "lowest-bit-is-not-surveyed",
        "fp32 that differs from bf16 only in its last bit is taken for bf16",
        {"backends/codec/triton_kernels.py": {"tl.minimum(bits & 0xFFFF, 1)": "tl.minimum(bits & 0xFFFE, 1)"}},
        "test_codec.py::test_every_bit_returns",
    ),
    fault(
        "tiles-never-name-zero",
        "the kernel gives every zero after a ReLU the longest form",
        {"backends/codec/triton_kernels.py": {"tl.where(nonzero >= DENSE, base, 0)": "base"}},
        "test_tiles.py::test_common_data_shrinks",
    ),
    fault(
        "encoding-waits-for-its-sizes",
        "every draft is trimmed at once, which stalls the host",
        {"backends/codec/tiled.py": {"wait or is_behind or drafts[0].has_sizes()": "True"}},
        "test_tiles.py::test_on_the_950_nothing_waits_for_the_device_or_runs_on_the_ai_cpu",
        emulated=True,
    ),
    fault(
        "draft-is-read-before-it-is-written",
        "a stream that decodes does not wait for the one that encoded",
        {"backends/codec/tiled.py": {"stream.wait_event(self._written)": "pass"}},
        "test_tiles.py::test_on_the_950_nothing_waits_for_the_device_or_runs_on_the_ai_cpu",
        emulated=True,
    ),
    fault(
        "bundled-tensors-all-read-the-first",
        "a storage that shares a call of the codec is read from the start of that call",
        {"compression/bundles.py": {"decoded[member.start : member.start + member.count]": "decoded[: member.count]"}},
        "test_tiles.py::test_a_blocks_activations_share_their_launches",
        emulated=True,
    ),
    fault(
        "overflow-buffer-is-too-small",
        "the host buffer lacks the room that the vendor's codec needs for each core",
        {"backends/codec/ascend.py": {" + _BYTES_PER_CORE * cores": ""}},
        "test_ascend.py::test_the_vendors_codec_runs_within_its_limits_only",
        emulated=True,
    ),
    fault(
        "backward-reads-before-decoding-ends",
        "the main stream does not wait for the side stream",
        {"compression/side_work.py": {"current_stream(device).wait_event(done)": "None"}},
        "test_activations.py::test_several_forward_passes_can_await_their_backward",
        emulated=True,
    ),
    fault(
        "encoding-starts-before-the-producer-ends",
        "the side stream does not wait for the main stream",
        {"compression/side_work.py": {"side.wait_stream(stream)": "pass"}},
        "test_activations.py::test_saved_memory_shrinks_as_reported",
        emulated=True,
    ),
    fault(
        "memory-is-reused-under-the-encoder",
        "the allocator is not told that the side stream still reads a freed tensor",
        {"compression/side_work.py": {"each.record_stream(side)": "pass"}},
        "test_activations.py::test_saved_memory_shrinks_as_reported",
        emulated=True,
    ),
)
