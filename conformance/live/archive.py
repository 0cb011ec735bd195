"""Saves a bounded number of cases, each whole or not at all."""

import uuid
from collections import Counter
from contextlib import suppress
from pathlib import Path

from conformance.live.case import Case


class Archive:
    def __init__(self, folder: Path, keep: int) -> None:
        self.folder, self._keep = folder, keep
        self.files: list[Path] = []
        self._saved: Counter[tuple[str, str]] = Counter()

    def has_room(self, operator: str, verdict: str) -> bool:
        return self._saved[operator, verdict] < self._keep

    def save(self, case: Case, verdict: str) -> Path:
        """The name is new, so no other rank's file is lost, nor an earlier run's. Raises OSError."""
        rank, step = case.origin["rank"], case.origin["step"]
        path = self.folder / f"{verdict}-{case.operator}-rank{rank}-step{step}-{uuid.uuid4().hex[:8]}.safetensors"
        self.rewrite(case, path)
        self._saved[case.operator, verdict] += 1
        self.files.append(path)
        return path

    def rewrite(self, case: Case, path: Path) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        try:
            partial.write_bytes(case.to_bytes())
            partial.replace(path)
        finally:
            with suppress(OSError):
                partial.unlink()
