"""Faults in gathering parameters."""

from conformance.faults.catalog.master_weights import MERGING_EARLY
from conformance.faults.fault import Faults

fault = Faults("param-sync", "param_sync")

_MEGATRON = "megatron/param_sync.py"
_GATHERING_TWICE = {"optimizer.is_moe_param, getattr(": "None, getattr("}

FAULTS = (
    fault(
        "unknown-selector-means-both",
        "a misspelt group is not refused",
        {"param_sync.py": {'which not in (None, "dense", "moe")': "False"}},
        "test_sync_params.py::test_bad_arguments_are_refused_before_anything_is_sent",
    ),
    fault(
        "unknown-group-gives-an-obscure-error",
        "Megatron's selector has no branch for a misspelt group",
        {_MEGATRON: {'dense_or_moe_group not in (None, "dense", "moe")': "False"}},
        "test_megatron.py::test_the_selector_picks_a_group_and_refuses_an_unknown_one",
    ),
    fault(
        "shard-is-chosen-by-global-rank",
        "in a strided group, a rank sends another rank's shard",
        {"param_sync.py": {"[group.rank()]": "[dist.get_rank() % group.size()]"}},
        "test_sync_params.py::test_every_rank_gets_every_shard",
    ),
    fault(
        "one-rank-skips-a-gather",
        "the ranks of a group disagree on the number of collectives",
        {
            "param_sync.py": {
                "for raw, group in gathers": (
                    "for raw, group in (gathers[:-1] if dist.is_initialized() and dist.get_rank() else gathers)"
                )
            }
        },
        "test_sync_params.py::test_every_rank_gets_every_shard",
    ),
    fault(
        "only-the-first-rank-enters-a-barrier",
        "a collective stands inside a block that is meant for logging",
        {
            "param_sync.py": {
                "    pending = [": "    if gathers and dist.get_rank() == 0:\n        dist.barrier()\n    pending = ["
            }
        },
        "test_sync_params.py::test_every_rank_gets_every_shard",
        hangs=True,
    ),
    fault(
        "every-bucket-is-gathered-twice",
        "both chained optimizers sync the whole model",
        {_MEGATRON: _GATHERING_TWICE},
        "test_megatron.py::test_each_bucket_is_gathered_once_and_training_is_unchanged",
    ),
    fault(
        "merged-experts-are-gathered",
        "the dense step gathers expert buckets while they hold fp32 masters",
        {_MEGATRON: _GATHERING_TWICE, "megatron/optimizer/adapted.py": MERGING_EARLY},
        "training/test_flagship.py::test_reused_masters_survive_at_expert_dp_2",
    ),
    fault(
        "only-the-last-chunk-is-confined",
        "with two model chunks, the first is still gathered twice",
        {_MEGATRON: {'getattr(optimizer, "model_chunks", ())': 'getattr(optimizer, "model_chunks", ())[-1:]'}},
        "test_megatron.py::test_experts_in_only_the_first_of_two_chunks",
    ),
    fault(
        "expert-optimizer-is-labelled-dense",
        "its step gathers the dense buckets again, and never its own",
        {_MEGATRON: {'all(is_dense) else "moe"': 'all(is_dense) else "dense"'}},
        "test_megatron.py::test_each_bucket_is_gathered_once_and_training_is_unchanged",
    ),
    fault(
        "chunk-without-buckets-raises",
        "the selector is applied to a model chunk of another kind",
        {_MEGATRON: {" and hasattr(chunk, name)": ""}},
        "test_megatron.py::test_fsdp_shards_are_judged_by_their_original_parameters",
        raises="AttributeError",
    ),
    fault(
        "selector-outlives-the-step",
        "later syncs reach only one group",
        {_MEGATRON: {"setattr(chunk, attribute, buckets)": 'group == "dense" and setattr(chunk, attribute, buckets)'}},
        "test_megatron.py::test_each_bucket_is_gathered_once_and_training_is_unchanged",
    ),
    fault(
        "selector-outlives-a-failed-step",
        "after an exception in the step, a forced sync reaches only one group",
        {_MEGATRON: {"    finally:": "    except BaseException:\n        raise\n    else:"}},
        "test_megatron.py::test_after_an_exception_in_the_step_a_sync_reaches_both_groups",
    ),
    fault(
        "experts-are-gathered-before-their-update",
        "an overlapped gather starts both groups after the dense step, so forward uses old expert weights",
        {_MEGATRON: {"_only(optimizer.is_moe_param, [first_chunk])": "_only(None, [first_chunk])"}},
        "test_megatron.py::test_a_gather_that_overlaps_the_step_follows_its_own_update",
    ),
    fault(
        "sync-returns-with-gathers-in-flight",
        "only the last gather is waited for, though the others may be on another group's stream",
        {"param_sync.py": {"for work in pending:": "for work in pending[-1:]:"}},
        "test_two_groups.py",
        emulated=True,
    ),
)
