"""Faults in context parallelism."""

from conformance.faults.fault import Faults

fault = Faults("attention", "context_parallel")

_RING, _ULYSSES = "context_parallel/ring.py", "context_parallel/ulysses.py"
_ASCEND, _LOSSES = "backends/ring_attention/ascend.py", "megatron/versions/context_parallel.py"
_RING_VALUES = "test_attention.py::test_a_ring_attends_as_to_the_whole_sequence"
_ULYSSES_VALUES = "test_attention.py::test_so_does_ulysses"

FAULTS = (
    fault(
        "ring-blocks-weigh-the-same",
        "partial attentions are averaged without their softmax's sums",
        {_RING: {"(part_log_sums - log_sums).sigmoid()[..., None]": "0.5"}},
        _RING_VALUES,
    ),
    fault(
        "ring-drops-others-key-gradients",
        "a key's gradient holds only what the last rank added",
        {_RING: {"grad_pairs.add_(sums.arrived())": "grad_pairs.add_(sums.arrived(), alpha=0)"}},
        _RING_VALUES,
    ),
    fault(
        "ring-sees-into-the-document-before",
        "a document that crosses to another rank sees one token too many",
        {"context_parallel/blocks.py": {"_held_before(start, source)": "_held_before(start - 1, source)"}},
        _RING_VALUES,
    ),
    fault(
        "ring-keeps-every-ranks-keys",
        "the values are right, but memory grows with the whole sequence",
        {
            _RING: {
                "        for source, visiting in _round_trip(pairs, ring):\n            for queries": (
                    "        for source, visiting in _round_trip(pairs, ring):\n"
                    "            vars(ctx)[f'from_{source}'] = visiting\n            for queries"
                )
            }
        },
        "test_attention.py::test_a_ring_keeps_only_its_own_share_for_backward",
    ),
    fault(
        "ring-sends-after-computing",
        "no transfer overlaps a block",
        {
            _RING: {
                "_Transfer(visiting, ring) if": "True if",
                "transfer.arrived()": "_Transfer(visiting, ring).arrived()",
            }
        },
        "test_attention.py::test_a_ring_computes_while_it_sends",
    ),
    fault(
        "ulysses-joins-late-chunks-in-rank-order",
        "the second half of a sequence is attended to in the wrong order",
        {
            "context_parallel/shares.py": {
                "[early, late.flip(0)], dim=1": "[early, late], dim=1",
                "[early, late.flip(0)]).flatten": "[early, late]).flatten",
            }
        },
        _ULYSSES_VALUES,
    ),
    fault(
        "ulysses-tiles-key-heads",
        "with too few key heads for the ranks, queries meet another group's keys",
        {_ULYSSES: {"unsqueeze(3).expand(-1, -1, -1, copies, -1)": "unsqueeze(2).expand(-1, -1, copies, -1, -1)"}},
        _ULYSSES_VALUES,
    ),
    fault(
        "loss-is-a-mean-of-the-ranks-means",
        "tokens weigh more on a rank where more are masked",
        {_LOSSES: {"config.context_parallel_size > 1": "False"}},
        "test_training.py::test_a_ring_trains_as_whole_sequences_do",
    ),
    fault(
        "mtp-counts-one-ranks-tokens",
        "the same in the loss of multi-token prediction",
        {
            "megatron/models/mtp.py": {
                "total / group.size()": "(chunks[group.rank()] + chunks[-1 - group.rank()]).sum()"
            }
        },
        "test_training.py::test_with_megatrons_own_settings",
    ),
    fault(
        "ranks-drop-the-same-weights",
        "the dropout of different heads is the same",
        {"megatron/context_parallel/core.py": {"str(core.cp_group.rank())": "str(0)"}},
        "test_dropout.py::test_ranks_drop_differently_from_generators_that_stay_alike",
    ),
    fault(
        "ring-backward-draws-other-dropout",
        "the vendor's backward is not given forward's place in the random stream",
        {_ASCEND: {'"offset": offset': '"offset": offset + 4'}},
        "test_dropout.py::test_backward_drops_what_forward_dropped",
        emulated=True,
    ),
    fault(
        "packed-statistics-are-read-token-first",
        "the vendor's softmax sums go to the wrong tokens and heads",
        {_ASCEND: {"heads * length + (tokens[:, None] - start)": "heads + len(heads) * (tokens[:, None] - start)"}},
        _RING_VALUES,
        emulated=True,
    ),
    fault(
        "ring-passes-no-causal-mask",
        "without a mask the vendor's operator ignores the causal mode",
        {_ASCEND: {'"atten_mask": compressed_mask(query.device), ': ""}},
        _RING_VALUES,
        emulated=True,
    ),
    fault(
        "ring-reads-before-arrival",
        "a block is computed on keys that are still under way",
        {_RING: {"work.wait()": "self._incoming.is_cpu and work.wait()"}},
        _RING_VALUES,
        emulated=True,
    ),
)
