"""How a feature declares its flags. Nothing in this package imports torch or Megatron."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from enum import Enum
from typing import Any, ClassVar

from mindspeed_npu.megatron.protocols.config import Args, Config


class Effect(Enum):
    """What a flag does to results, which decides how it is judged."""

    SAME_BITS = "identical"
    ROUNDS_UPDATE = "rounds the update"
    ROUNDS = "rounds"
    # These two say what is trained, so the baseline of a comparison has them too.
    MODEL = "defines the model"
    DATA = "defines the data"


@dataclass(frozen=True)
class Flag:
    help: str
    effect: Effect
    type: type
    choices: tuple[str, ...] | None = None
    least: float = 0
    # Names of other options. `excludes` gives the reason for each.
    implies: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()
    excludes: Mapping[str, str] = field(default_factory=dict)


def switch(help: str, effect: Effect, default: bool = False, **rules: Any) -> bool:
    """One that is on by default is written `--no-...`."""
    return field(default=default, metadata={"flag": Flag(help, effect, bool, **rules)})


def value(kind: type, help: str, effect: Effect, default: Any = None, **rules: Any) -> Any:
    """`kind` is int, float or str."""
    return field(default=default, metadata={"flag": Flag(help, effect, kind, **rules)})


@dataclass(frozen=True, kw_only=True)
class FlagGroup:
    """A feature's flags are the fields of a subclass, and its rules these methods.

    A group inherits from another whose flags it reads. `Options` inherits from all, so name the group whose rule you
    call: `RouterFlags.configure(options, config)`.

    `mindspeed-verify job` calls them too, on a namespace with the names of both Megatron's arguments and its config.
    """

    # Further values for flags of Megatron's own.
    CHOICES: ClassVar[Mapping[str, tuple[str, ...]]] = {}

    def given(self, *effects: Effect) -> dict[str, Any]:
        """The options that differ from their defaults: all, or those with these effects."""
        return {
            option.name: getattr(self, option.name)
            for option in fields(self)
            if getattr(self, option.name) != option.default
            and (not effects or option.metadata["flag"].effect in effects)
        }

    def check(self) -> None:
        """Raises ValueError for what is wrong with the options alone."""

    def configure(self, config: Config) -> None:
        """Writes what the flags mean into Megatron's parsed arguments, or a TransformerConfig, before their checks.

        It meets both, and copies of both, so a second call must change nothing.
        """

    def model_problems(self, config: Config) -> Iterable[str]:
        """Why a model with this TransformerConfig cannot have the options."""
        return ()

    def run_problems(self, args: Args) -> Iterable[str]:
        """Why a run with these arguments of Megatron's cannot."""
        return ()


def dashed(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def spell(name: str) -> str:
    """Both spellings of an option, for messages: it may have come from `enable()` or from the command line."""
    return f"{name} ({dashed(name)})"


def refuse(problems: Iterable[str]) -> None:
    if found := list(problems):
        raise ValueError("\n".join(found))


def beyond_last_layer(options: FlagGroup, name: str, layers: int | None, config: Config) -> Iterable[str]:
    if layers and layers > config.num_layers:
        yield f"{spell(name)} is {getattr(options, name)!r}, but {spell('num_layers')} is only {config.num_layers}"
