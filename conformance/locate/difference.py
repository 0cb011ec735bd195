"""The `mismatch` of a report."""

from dataclasses import asdict, dataclass


@dataclass(frozen=True)
class Difference:
    """Where a run first parts from what it is compared with. A crash or a hang has only some of these."""

    message: str
    step: int | None = None
    rank: int | None = None
    module: str | None = None
    tensor: str | None = None

    @property
    def place(self) -> str:
        return ", ".join(
            f"{name} {value}" for name, value in asdict(self).items() if name != "message" and value not in (None, "")
        )
