"""One fault of the code under test, as a user could report it upstream."""

import textwrap
from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """A report's JSON lists these under `findings`, as `dataclasses.asdict` gives them, and its page shows them."""

    title: str
    feature: str
    # Those that it takes to meet the fault, as a launch script has them. Empty if none does.
    flags: str
    expected: str
    got: str
    # A few lines of Python that show the fault, or a command.
    reproducer: str
    # A change of flags, such as "add --npu-deterministic", under which the same check was seen to pass.
    avoided_by: str | None = None
    # Such as a step, rank, module and tensor, or the line that raised.
    place: str | None = None
    # The contracts, or the parts of a job, that met this one cause.
    seen_by: tuple[str, ...] = ()

    def describe(self) -> str:
        facts = {
            "flags": self.flags or "none needed",
            "at": self.place,
            "expected": self.expected,
            "got": self.got,
            "avoided by": self.avoided_by or "none known",
            "seen by": ", ".join(self.seen_by),
        }
        lines = [f"{label}: {text}" for label, text in facts.items() if text]
        lines += ["reproducer:", textwrap.indent(self.reproducer.rstrip(), "    ")]
        return f"FINDING ({self.feature}) {self.title}\n" + textwrap.indent("\n".join(lines), "  ")
