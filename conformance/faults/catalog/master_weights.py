"""Faults in split masters, their optimizers and their checkpoints."""

from conformance.faults.fault import Faults

fault = Faults("master-weights", "master_weights")

MERGING_EARLY = {
    "    def _step_inner(self) -> None:": """\
    def prepare_grads(self):
        for region in self._masters._regions:
            region.merge()
        return super().prepare_grads()

    def _step_inner(self) -> None:"""
}

_SWAPPED, _SWAPPING = "megatron/optimizer/swapped.py", "master_weights/swapping.py"
_TOUR = "test_beside_adamw.py::test_every_event_in_one_run"
_HOST_MEMORY = "master_weights/host_memory.py"
_SCALER = "test_many.py::test_a_scaler_unscales_and_skips_with_no_wait[torch.bfloat16]"
_TABLE = "backends/masters/triton_table.py"
_TOGETHER = "test_many.py::test_moments_that_are_compressed_together_change_no_value"
_BOUND = "test_adamw.py::test_each_step_is_within_the_bound"
_SWAPPED_TRAINING = "test_swap.py::test_training_and_skipped_steps_are_as_without_it"

FAULTS = (
    fault(
        "ties-round-away-from-zero",
        "a master halfway between two bf16 values gives another weight than the cast",
        {"backends/masters/portable.py": {"bits & 0x17FFF": "bits & 0x8000"}},
        "test_split.py::test_every_weight_at_every_rounding_boundary",
    ),
    fault(
        "nan-wraps-to-zero",
        "rounding by integer addition turns some NaNs into zero",
        {
            "backends/masters/portable.py": {
                "torch.where(master.isnan(), (bits & 0x7F0000) == 0, past_half)": "past_half"
            }
        },
        "test_split.py::test_every_weight_at_every_rounding_boundary",
    ),
    fault(
        "tie-bit-is-lost",
        "the carry is guessed from the low half, which is wrong for one master in 131,072",
        {"backends/masters/portable.py": {".view(-1)[: len(weight)]": ".view(-1)[: len(weight)] | (low == -(2**15))"}},
        "test_split.py::test_every_weight_at_every_rounding_boundary",
    ),
    fault(
        "residual-passes-through-fp16",
        "residual bits are treated as numbers, which changes those that spell a signalling NaN",
        {
            "master_weights/split.py": {
                "flat(residual))": "flat(residual).view(torch.float16).float().half().view(torch.int16))"
            }
        },
        "test_split.py::test_the_weight_is_the_cast_and_the_master_returns",
    ),
    fault(
        "bias-correction-runs-ahead",
        "the step count is one too high",
        {"master_weights/updates.py": {"int(count) + 1,": "int(count) + 2,"}},
        "test_adamw.py::test_each_step_is_within_the_bound",
    ),
    fault(
        "main-grad-is-rounded",
        "an fp32 gradient is cast to bf16 before the update",
        {"master_weights/updates.py": {"else runs[0].grad.float()": "else runs[0].grad.bfloat16()"}},
        "test_adamw.py::test_each_step_is_within_the_bound",
    ),
    fault(
        "reload-keeps-old-residuals",
        "after reload_weights, masters are off by up to half a bf16 unit",
        {"master_weights/adamw.py": {'if "master" in self.state.get(param, ()):': "if False:"}},
        _TOUR,
    ),
    fault(
        "saved-master-has-another-dtype",
        "a state dict holds widened masters",
        {"master_weights/entries.py": {"master_of(param, entry)}": "master_of(param, entry).double()}"}},
        "test_adamw_state.py::test_a_run_resumes_bit_for_bit_by_way_of_the_reference",
    ),
    fault(
        "only-lr-follows-a-schedule",
        "a group's betas stay as they were at its first step",
        {"master_weights/updates.py": {'*group["betas"], group': '*group.setdefault("seen", group["betas"]), group'}},
        _TOUR,
    ),
    fault(
        "resumed-groups-share-settings",
        "a resume gives every group the first one's weight decay",
        {
            "master_weights/adamw.py": {
                '"param_groups": given["param_groups"]}': (
                    '"param_groups": [g | {"weight_decay": given["param_groups"][0]["weight_decay"]} '
                    'for g in given["param_groups"]]}'
                )
            }
        },
        _TOUR,
    ),
    fault(
        "state-dict-shares-its-moments",
        "a checkpoint that is written in the background holds moments of later steps",
        {"master_weights/entries.py": {"copied=True": "copied=False"}},
        _TOUR,
    ),
    fault(
        "unstepped-state-undoes-training",
        "resetting the optimizer puts the initial weights back",
        {"master_weights/saved.py": {"is_blank or param not in stepped": "False", "== 0 and": "== -1 and"}},
        _TOUR,
    ),
    fault(
        "skipped-parameter-decays",
        "a parameter without a gradient still shrinks",
        {
            "master_weights/adamw.py": {
                "work[-1].append((param, grad))": (
                    "work[-1].append((param, grad))\n                else:\n"
                    '                    param.mul_(1 - group["lr"] * group["weight_decay"])'
                )
            }
        },
        _TOUR,
    ),
    fault(
        "parameters-share-a-step-count",
        "a thawed parameter gets the bias correction of those that trained all along",
        {"master_weights/updates.py": {', count_key(member.state["step"])]': "]"}},
        _TOUR,
    ),
    fault(
        "vendor-adamw-decays-by-the-corrected-rate",
        "on Ascend, early steps decay weights by a multiple of what was asked",
        {"backends/masters/ascend.py": {"step.weight_decay / gain": "step.weight_decay"}},
        _BOUND,
        emulated=True,
    ),
    fault(
        "joined-tensors-share-a-word-of-carries",
        "after a tensor of ragged size, the next ones read their neighbours' carries",
        {"backends/masters/joining.py": {"[-len(tensor) % unit for": "[0 for", " + -len(tensor) % unit": ""}},
        _SCALER,
        emulated=True,
    ),
    fault(
        "skipped-step-is-counted",
        "after an overflow, the bias correction on the device runs ahead",
        {"master_weights/scaling.py": {"number - factors[-1]": "number"}},
        _SCALER,
        emulated=True,
    ),
    fault(
        "shared-piece-keeps-its-first-moments",
        "moments that are compressed together never change after their first step",
        {"master_weights/moments.py": {"        piece.write(values)": "        pass"}},
        _TOGETHER,
        emulated=True,
    ),
    fault(
        "triton-table-drops-a-last-chunk",
        "the end of a tensor that is longer than a chunk is never updated",
        {_TABLE: {"-(-lengths // chunk)": "(lengths // chunk).clip(1)"}},
        _SCALER,
        raises="RuntimeError",
    ),
    fault(
        "triton-reads-ragged-runs-as-aligned",
        "a tensor that starts off a vector's boundary is updated a few elements early",
        {_TABLE: {"(starts_off or weight": "(weight"}},
        "test_many.py::test_parameters_may_be_slices_of_one_buffer",
    ),
    fault(
        "triton-rounds-the-first-moments-gain",
        "1 - beta1 passes through fp16, which the first-use trial's round betas cannot show",
        {_TABLE: {"1 - step.beta1,": "float(np.float16(1 - step.beta1)),"}},
        _BOUND,
    ),
    fault(
        "triton-drops-the-moments-lower-halves",
        "moments that are compressed in the update keep only their upper 16 bits",
        {
            "backends/masters/triton_packed.py": {
                "lambda _: draft,": "lambda _: draft._replace(figures=draft.figures * (torch.arange(4) < 3)),"
            }
        },
        _TOGETHER,
    ),
    fault(
        "deferred-clipping-is-forgotten",
        "under the fused update, gradients are never clipped",
        {"megatron/optimizer/clipping.py": {"owner.pending_clip *= factor": "pass"}},
        "test_megatron_steps.py::test_the_fused_update_clips_as_stock_does",
    ),
    fault(
        "megatron-reload-keeps-old-residuals",
        "Megatron's reload_model_params does nothing",
        {"megatron/optimizer/distributed.py": {"self._reset_masters()": "pass"}},
        "test_any_order.py::test_every_event_in_one_run",
    ),
    fault(
        "skipped-step-leaves-masters-merged",
        "after an overflow, the model reads fp32 bytes as bf16 weights",
        {"megatron/optimizer/adapted.py": MERGING_EARLY},
        "test_any_order.py::test_every_event_in_one_run",
    ),
    fault(
        "failed-step-leaves-masters-merged",
        "after an exception in the step, the model reads fp32 bytes as bf16 weights",
        {
            "megatron/optimizer/masters.py": {
                "        finally:\n            for": (
                    "        except BaseException:\n            raise\n        else:\n            for"
                )
            }
        },
        "test_megatron_steps.py::test_an_exception_leaves_weights_and_masters_as_they_were",
    ),
    fault(
        "shard-is-found-by-global-rank",
        "with tensor parallelism, masters lie over another rank's shard",
        {
            "megatron/optimizer/masters.py": {
                "bucket), group.rank(),": "bucket), torch.distributed.get_rank() % group.size(),"
            }
        },
        "test_strided_groups.py::test_masters_lie_in_their_own_ranks_shard",
    ),
    fault(
        "step-runs-once-for-each-bucket",
        "work on the whole optimizer is repeated for every bucket",
        {
            "megatron/optimizer/adapted.py": {
                "self.optimizer.step()": "[self.optimizer.step() for _ in self._masters._regions or [0]]"
            }
        },
        "test_megatron_steps.py::test_training_is_bit_identical_to_stock",
    ),
    fault(
        "only-the-last-buffer-is-taken-over",
        "a stale loop variable leaves all buffers but one without their masters",
        {
            "megatron/optimizer/masters.py": {
                "for buffer, bucket_ranges in buffers:": "for buffer, bucket_ranges in buffers[-1:]:"
            }
        },
        "test_megatron_steps.py::test_training_is_bit_identical_to_stock",
    ),
    fault(
        "parked-fp32-parameters-stop-training",
        "once a trainer has moved the optimizer, updates of fp32 parameters never reach the model",
        {"megatron/optimizer/distributed.py": {"weights.copy_(shard)": "pass"}},
        "test_parking.py::test_training_goes_on_as_if_nothing_had_been_parked",
    ),
    fault(
        "checkpoint-drops-residuals",
        "a checkpoint holds the weights in place of the masters",
        {"megatron/optimizer/adapted.py": {"self._ties.read(value)": "self._ties.read(value).bfloat16().float()"}},
        "test_checkpoints.py::test_files_cross_both_ways_without_data_parallelism",
    ),
    fault(
        "checkpoint-nests-masters-too-deep",
        "saved masters are wrapped in one more list than Megatron reads",
        {
            "megatron/optimizer/replicated.py": {
                "[[self._plain(main) for main in group] for": "[[[self._plain(main) for main in group]] for"
            }
        },
        "test_checkpoints.py::test_files_cross_both_ways[replicated]",
        raises="AttributeError",
    ),
    fault(
        "stock-checkpoint-loads-as-garbage",
        "fp32 masters are read as if their halves were a weight and a residual",
        {
            "megatron/optimizer/adapted.py": {
                "self._ties.write(main, master)": (
                    "self._ties.write(main, master.contiguous().view(-1, "
                    "1).view(torch.int16).flip(1).view(torch.float32))"
                )
            }
        },
        "test_checkpoints.py::test_files_cross_both_ways_without_data_parallelism",
    ),
    fault(
        "legacy-keyword-is-mandatory",
        "a gathered checkpoint does not load through Megatron's sharded loader",
        {
            "megatron/optimizer/distributed.py": {
                "state_dict: Any, *, update_legacy_format: bool = False": (
                    "state_dict: Any, *, update_legacy_format: bool"
                )
            }
        },
        "test_strided_groups.py::test_the_sharded_loader_can_hand_over_a_gathered_state",
        raises="TypeError",
    ),
    fault(
        "bad-checkpoint-strands-the-other-ranks",
        "the first rank refuses a checkpoint, and the others wait for it for ever",
        {
            "megatron/optimizer/loading.py": {
                "error = raised": 'raise ValueError(f"not loaded, since rank {dist.get_rank()} met {raised!r}")'
            }
        },
        "test_damaged_checkpoints.py::test_a_damaged_gathered_checkpoint",
        hangs=True,
    ),
    fault(
        "swapped-master-is-rounded",
        "the master goes back to the host as its weight, so small updates never add up",
        {_SWAPPED: {"weight[span].copy_(rest[0])": "rest[0].copy_(weight[span].copy_(rest[0]))"}},
        _SWAPPED_TRAINING,
    ),
    fault(
        "last-swapped-piece-is-not-updated",
        "the pipeline of copies ends one piece early",
        {_SWAPPING: {"        if arriving:\n": "        if False:\n"}},
        _SWAPPED_TRAINING,
    ),
    fault(
        "swapped-step-counts-each-piece",
        "Adam's bias correction runs ahead in every piece but a tensor's first",
        {_SWAPPED: {'state["step"].clone()': 'state["step"] + (span.start > 0)'}},
        _SWAPPED_TRAINING,
    ),
    fault(
        "reload-misses-swapped-masters",
        "after a start from weights alone, the first step brings back the initial weights",
        {_SWAPPED: {"            master.reset()": "            pass"}},
        "test_swap.py::test_reloading_and_loading_reach_every_piece",
    ),
    fault(
        "loaded-residuals-stay-on-the-device",
        "under swapping and reuse, a resumed run has the masters of its weights and not of its checkpoint",
        {_SWAPPED: {"store.write(span, part)": "pass"}},
        "test_swap.py::test_reloading_and_loading_reach_every_piece",
        emulated=True,
    ),
    fault(
        "swapped-state-is-never-freed",
        "host memory stays taken after the optimizer is dropped",
        {_HOST_MEMORY: {"weakref.finalize(self, _unpin, self._pieces, device)": "weakref.finalize(Tensor, id, self)"}},
        "test_swap_memory.py::test_the_host_holds_one_copy_until_the_optimizer_is_dropped",
    ),
    fault(
        "pinned-memory-stays-cached",
        "a dropped optimizer's pinned memory goes to torch's cache, and not to the system",
        {_HOST_MEMORY: {"        empty_cache()": "        pass"}},
        "test_swap_memory.py::test_pinned_memory_goes_back_to_the_system",
        emulated=True,
    ),
    fault(
        "swapped-pieces-pile-up",
        "the whole state is on the device by the end of a step",
        {_SWAPPING: {"if len(leaving) > 1:": "if False:"}},
        "test_swap_memory.py::test_a_step_holds_its_share_of_the_state",
        emulated=True,
    ),
    fault(
        "update-overtakes-its-upload",
        "a piece is updated while it is still arriving",
        {_SWAPPING: {"self.uploaded.wait(self._main)": "pass"}},
        _SWAPPED_TRAINING,
        emulated=True,
    ),
    fault(
        "download-overtakes-its-update",
        "a piece leaves while it is still being updated",
        {_SWAPPING: {"stream.wait_stream(self._main)": "stream is self._up and stream.wait_stream(self._main)"}},
        _SWAPPED_TRAINING,
        emulated=True,
    ),
    fault(
        "host-reads-a-piece-in-flight",
        "a piece is read, and its device memory freed, before its download has ended",
        {_SWAPPING: {"self._downloaded.synchronize()": "pass"}},
        _SWAPPED_TRAINING,
        emulated=True,
    ),
)
