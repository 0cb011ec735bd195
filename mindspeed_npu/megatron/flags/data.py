"""The flags of datasets, tokenizers and starting weights."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from mindspeed_npu.megatron.flags import Effect, FlagGroup, spell, switch, value
from mindspeed_npu.megatron.protocols.config import Args, Config

HUGGINGFACE = "PretrainedFromHF"


class Template(NamedTuple):
    """What a prompt template still decides once the data is tokenized."""

    # Takes the place of the tokenizer's own end token.
    eos: str | None = None
    # Join the vocabulary if it lacks them.
    stop_words: tuple[str, ...] = ()
    # Only the last answer ends in the end token. An earlier one has it as the next prompt's first label.
    efficient_eos: bool = False


_PLAIN = """default empty trl cpm mistral mixtral magistral llama2 alpaca deepseek2 deepseek2-lite minicpm3 deepseek3
    hunyuan"""
TEMPLATES = {
    name: template
    for names, template in {
        _PLAIN: Template(),
        "qwen qwen3 qwen_lf qwen_r1 qwen_math_r1": Template("<|im_end|>"),
        "chatml chatml_de": Template("<|im_end|>", ("<|im_start|>",)),
        "llama3": Template("<|eot_id|>"),
        "plm": Template("<|endoftext|>"),
        "intern2": Template(stop_words=("<|im_end|>",)),
        "deepseek4": Template(stop_words=("<\uff5cend\u2581of\u2581sentence\uff5c>",)),
        "chatglm2 gemma baichuan2 gpt_oss": Template(efficient_eos=True),
        "chatglm3 chatglm3_system glm4 glm4_moe": Template(None, ("<|user|>", "<|observation|>"), True),
        "bailing_mini": Template(None, ("<|endoftext|>",), True),
    }.items()
    for name in names.split()
}
_VARIABLE = ("variable_seq_lengths",)


@dataclass(frozen=True, kw_only=True)
class DataFlags(FlagGroup):
    CHOICES: ClassVar[Mapping[str, tuple[str, ...]]] = {"--tokenizer-type": (HUGGINGFACE,)}

    tokenizer_name_or_path: str | None = value(str, f"the folder of a {HUGGINGFACE} tokenizer", Effect.DATA)
    tokenizer_not_use_fast: bool = switch("ask transformers for the tokenizer written in Python", Effect.DATA)
    trust_remote_code: bool = switch("let the tokenizer's folder run its own code", Effect.DATA)
    padded_vocab_size: int | None = value(int, "the rows of the embedding", Effect.DATA, least=1)
    prompt_type: str | None = value(
        str, "the template that the data was prepared with", Effect.DATA, choices=tuple(TEMPLATES)
    )

    handler_name: str = value(str, "how raw data is read; only GeneralPretrainHandler can be", Effect.DATA, "")
    json_keys: str = value(str, "the field of raw data that holds the text", Effect.DATA, "text")
    append_eod: bool = switch("end each document of raw data with the end token", Effect.DATA)
    output_prefix: str | None = value(str, "where raw data goes once it is tokenized", Effect.DATA)
    fix_sub_seq_length: int = value(
        int, "in packed pretraining, attend within blocks of this length, not documents", Effect.DATA, -1, least=-1
    )
    no_shared_storage: bool = switch("build the datasets' indexes on every node", Effect.DATA)

    stage: str | None = value(
        str, "supervised fine-tuning", Effect.DATA, choices=("sft",), needs=("is_instruction_dataset",)
    )
    is_instruction_dataset: bool = switch("train on the answers in prepared instruction data", Effect.DATA)
    neat_pack: bool = switch("take packed samples' boundaries from the data, not from end tokens", Effect.DATA)
    no_shuffle: bool = switch("read instruction data in order", Effect.DATA)
    full_shuffle_instruction_dataset: bool = switch("shuffle instruction data across epochs", Effect.DATA)
    padded_samples: bool = switch("fill an epoch's last batch with the first samples", Effect.DATA)
    cut_max_seqlen: bool = switch("cut a long sample at its end, not turn by turn", Effect.DATA)
    no_cut_token: bool = switch("leave whole a sample that would be cut at its end", Effect.DATA, implies=_VARIABLE)
    no_pad_to_seq_lengths: bool = switch("pad a microbatch only to its longest sample", Effect.DATA, implies=_VARIABLE)
    pad_to_multiple_of: int = value(int, "and then to a multiple of this", Effect.DATA, 8, least=1)
    tokenizer_padding_side: str = value(str, "where padding goes", Effect.DATA, "right", choices=("right", "left"))
    variable_seq_lengths: bool = switch("let pipeline stages tell each other their shapes", Effect.DATA)

    enable_hf2mg_convert: bool = switch("start from converted HuggingFace weights; converts nothing", Effect.DATA)
    mg_save_dir: str | None = value(str, "where the converted weights of --load are", Effect.DATA)
    enable_mg2hf_convert: bool = switch("only warns: no HuggingFace weights are written", Effect.DATA)
    load_checkpoint_loosely: bool = switch("allow missing and unexpected weights in --load", Effect.DATA)

    def configure(self, config: Config) -> None:
        if self.padded_vocab_size and hasattr(config, "padded_vocab_size"):
            config.padded_vocab_size = self.padded_vocab_size
        if self.variable_seq_lengths:
            config.variable_seq_lengths = True
            if not _experts(config):
                # Megatron refuses its default dispatcher even where there is nothing to dispatch.
                config.moe_token_dispatcher_type = "alltoall"

    def run_problems(self, args: Args) -> Iterator[str]:
        given = vars(args).get
        if given("tokenizer_type") == HUGGINGFACE and not self.tokenizer_name_or_path:
            yield f"--tokenizer-type {HUGGINGFACE} needs {spell('tokenizer_name_or_path')}"
        if self.neat_pack and not given("reset_attention_mask"):
            yield f"{spell('neat_pack')} needs {spell('reset_attention_mask')}"
        has_blocks = given("reset_attention_mask") and 0 < self.fix_sub_seq_length <= (given("seq_length") or 0)
        if has_blocks and given("reset_position_ids") and not self.is_instruction_dataset:
            yield (
                f"{spell('fix_sub_seq_length')} cannot be combined with {spell('reset_position_ids')}: "
                "rotary positions would have to start again inside a block"
            )
        if (self.padded_vocab_size or 0) % (tp_size := given("tensor_model_parallel_size") or 1):
            yield (
                f"{spell('padded_vocab_size')} is {self.padded_vocab_size}, "
                f"not a multiple of {spell('tensor_model_parallel_size')}, {tp_size}"
            )
        if self.variable_seq_lengths and _experts(args) and given("moe_token_dispatcher_type") == "allgather":
            yield f"variable lengths, as of {spell('no_pad_to_seq_lengths')}, need --moe-token-dispatcher-type alltoall"
        loads_shards = given("use_distributed_optimizer") and not (given("no_load_optim") or given("finetune"))
        if given("ckpt_step") and given("ckpt_format") == "torch" and loads_shards:
            yield (
                "with --ckpt-format torch, Megatron's distributed optimizer ignores --ckpt-step and loads the latest "
                "checkpoint: write the step into latest_checkpointed_iteration.txt instead"
            )


def _experts(config: Config) -> int | None:
    return getattr(config, "num_moe_experts", None) or getattr(config, "num_experts", None)
