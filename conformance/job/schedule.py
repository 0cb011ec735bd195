"""What Megatron would refuse among the flags that the check does not follow.

Only flags that are given can be at fault: a program may have its own default for one that is missing.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress

from conformance.job import values
from conformance.job.flags import Flags
from conformance.job.shell.unresolved import is_resolved

_WHOLE_NUMBERS = """
    num-workers num-dataset-builder-threads vocab-extra-ids make-vocab-size-divisible-by log-interval logging-level
    tensorboard-log-interval tensorboard-queue-size profile-step-start profile-step-end save-interval ckpt-step
    train-iters train-samples eval-iters eval-interval exit-interval exit-duration-in-mins lr-decay-iters
    lr-decay-samples lr-warmup-iters lr-warmup-samples lr-wsd-decay-iters lr-wsd-decay-samples hysteresis seed
    manual-gc-interval distributed-timeout-minutes ddp-bucket-size ddp-num-buckets rampup-batch-size
"""
_NUMBERS = """
    lr min-lr lr-warmup-fraction lr-warmup-init start-weight-decay end-weight-decay initial-loss-scale min-loss-scale
    loss-scale-window init-method-std
"""
_CHOICES = {
    "--lr-decay-style": ("constant", "linear", "cosine", "inverse-square-root", "WSD"),
    "--weight-decay-incr-style": ("constant", "linear", "cosine"),
    "--dataloader-type": ("single", "cyclic", "external"),
}
_PARSERS: dict[str, Callable[[str], float]] = {
    **{f"--{name}": values.integer for name in _WHOLE_NUMBERS.split()},
    **{f"--{name}": values.signed_number for name in _NUMBERS.split()},
}
_BY_SPLIT = "train-data-path valid-data-path test-data-path"
_EXCLUDES = {
    "train-iters": "train-samples lr-decay-samples lr-warmup-samples rampup-batch-size",
    "train-samples": "lr-decay-iters lr-warmup-iters",
    "lr-warmup-fraction": "lr-warmup-iters lr-warmup-samples",
    "mock-data": f"data-path {_BY_SPLIT}",
    "data-path": f"data-args-path {_BY_SPLIT}",
    "deterministic-mode": "use-flash-attn cross-entropy-loss-fusion",
    "ddp-bucket-size": "ddp-num-buckets",
    "swiglu": "squared-relu",
    "multi-latent-attention": "rotary-interleaved use-glm-rope",
}


def schedule_problems(flags: Flags) -> Iterator[str]:
    given = {flag: words for flag, words in flags.given.items() if all(map(is_resolved, words))}
    for flag, words in given.items():
        try:
            for word in words if flag in _PARSERS else ():
                _PARSERS[flag](word)
        except ValueError as error:
            yield f"{flag} must be {error}, not {word!r}"
        if flag in _CHOICES and words[0] not in _CHOICES[flag]:
            yield f"{flag} must be one of {', '.join(_CHOICES[flag])}, not {words[0]!r}"
    active = {flag.removeprefix("--") for flag, words in given.items() if words != ["0"]}
    for name, others in _EXCLUDES.items():
        for other in others.split():
            if {name, other} <= active:
                yield f"--{name} cannot be combined with --{other}"
    if given.get("--weight-decay-incr-style", ["constant"]) == ["constant"]:
        for flag in sorted(given.keys() & {"--start-weight-decay", "--end-weight-decay"}):
            yield f"{flag} needs --weight-decay-incr-style linear or cosine"
    if given.get("--attention-backend") == ["local"] and "--spec" not in given:
        yield "--attention-backend local needs --spec local"
    with suppress(KeyError, ValueError):
        if float(given["--min-lr"][0]) > float(given["--lr"][0]):
            yield f"--min-lr {given['--min-lr'][0]} is above --lr {given['--lr'][0]}"
