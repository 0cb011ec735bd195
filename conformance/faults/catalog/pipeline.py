"""Faults in placing layers."""

from conformance.faults.fault import Faults

fault = Faults("models", "pipeline")

_NOOP, _STAGES = "megatron/pipeline/noop.py", "megatron/pipeline/stages.py"
_NO_CHANGE = "test_placement.py::test_noop_layers_change_nothing"

FAULTS = (
    fault(
        "checkpoint-keys-count-noop-layers",
        "a distributed checkpoint fits only a model with the same no-op layers",
        {_NOOP: {'f"{prefix}layers.{new}."': 'f"{prefix}layers.{old}."'}},
        _NO_CHANGE,
    ),
    fault(
        "a-noop-layer-returns-its-input",
        "the schedule empties a chunk's output, which is also its input",
        {_NOOP: {"hidden_states.clone()": "hidden_states"}},
        _NO_CHANGE,
    ),
    fault(
        "stacked-layers-have-gaps",
        "a distributed checkpoint leaves the rows of no-op layers unwritten",
        {_NOOP: {"[place] if sharded_offsets else sharded_offsets": "sharded_offsets"}},
        _NO_CHANGE,
    ),
    fault(
        "an-output-is-freed-while-it-is-sent",
        "with virtual stages, the next stage sometimes receives garbage",
        {_STAGES: {"sent.detach()": "sent"}},
        "test_placement.py::test_an_overlapped_send_keeps_its_memory",
    ),
    fault(
        "uneven-stages-keep-even-offsets",
        "layers get the numbers, the kinds and the checkpoint keys of others",
        {_STAGES: {"sum(stage[chunk] for stage in stages[:rank])": "rank * (config.num_layers // len(stages))"}},
        "test_placement.py::test_stages_have_the_listed_layers",
    ),
    fault(
        "chunks-are-numbered-stage-by-stage",
        "a stage's virtual chunks get consecutive layers, though the schedule visits every stage between them",
        {
            _STAGES: {
                "sum(sum(stage[:chunk]) for stage in stages) + sum(stage[chunk] for stage in stages[:rank])": (
                    "sum(map(sum, stages[:rank])) + sum(stages[rank][:chunk])"
                )
            }
        },
        "test_placement.py::test_virtual_chunks_have_the_listed_layers",
    ),
)
