"""Finds what `--against` and `--megatron` name. Nothing there is imported, run or written."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from conformance.against import releases
from conformance.against.errors import AgainstError
from conformance.against.usage import USAGE_VARIABLE, usage_folder

PACKAGES_VARIABLE = "MINDSPEED_VERIFY_AGAINST"
_TITLES = {"mindspeed": "MindSpeed", "mindspeed_llm": "MindSpeed-LLM", "megatron": "Megatron"}


@dataclass(frozen=True)
class Checkout:
    """A package of the user's, in a checkout or installed. `str` names it in reports."""

    package: Path
    version: str | None
    commit: str | None

    @classmethod
    def at(cls, package: Path) -> "Checkout":
        return cls(package, releases.version_of(package), releases.commit_of(package.parent))

    @property
    def root(self) -> Path:
        return self.package.parent

    @property
    def title(self) -> str:
        return _TITLES[self.package.name]

    def __str__(self) -> str:
        if self.package.name == "megatron":
            return f"{self.title} {self.version or 'of unknown release'}"
        if self.commit and not releases.is_edited(self.package):
            return f"{self.title} {self.commit[:8]}"
        release = f"{self.commit[:8]} with edits" if self.commit else self.version
        return " ".join(filter(None, [self.title, release, f"(sources {releases.digest_of(self.package)[:8]})"]))


@dataclass(frozen=True)
class Against:
    """The user's MindSpeed, perhaps with MindSpeed-LLM, and the Megatron that they run on."""

    mindspeed: Checkout
    llm: Checkout | None
    megatron: Checkout

    def __str__(self) -> str:
        return f"{self.mindspeed}{f' and {self.llm}' if self.llm else ''} on {self.megatron}"

    def environment(self, scratch: Path, base: Mapping[str, str] = os.environ) -> dict[str, str]:
        """`base`, and what a child needs to import this Megatron and to `load()`. Children write under `scratch`.

        A child that does not call `load()` runs stock Megatron.
        """
        scratch = scratch.resolve()
        usage_folder(scratch).mkdir(parents=True, exist_ok=True)
        packages = {each.package.name: str(each.root) for each in (self.mindspeed, self.llm) if each}
        folders = [folder for folder in base.get("PYTHONPATH", "").split(os.pathsep) if folder]
        if not _holds_torch(self.megatron.root) or _importable_megatron() != self.megatron.package:
            folders.insert(0, str(self.megatron.root))
        return {
            **base,
            PACKAGES_VARIABLE: json.dumps(packages),
            USAGE_VARIABLE: str(usage_folder(scratch)),
            "PYTHONPATH": os.pathsep.join(folders),
            "PYTHONDONTWRITEBYTECODE": "1",
            # On import, MindSpeed deletes this folder if a build of the user's holds a lock in it.
            "TORCH_EXTENSIONS_DIR": str(scratch / "extensions"),
        }


def resolve(paths: Sequence[str | Path], megatron: str | Path | None = None, *, training: bool = True) -> Against:
    """Each path is a checkout, a package's own folder or a site-packages. `training` asks for `megatron.training`."""
    found: dict[str, Path] = {}
    for path in paths:
        for package in _packages("--against", path, ("mindspeed", "mindspeed_llm")):
            if found.setdefault(package.name, package) != package:
                raise AgainstError(
                    f"--against names two copies of {_TITLES[package.name]}, {found[package.name]} and {package}. "
                    "Give one at a time."
                )
    if "mindspeed" not in found:
        raise AgainstError("MindSpeed-LLM runs on MindSpeed. Repeat --against with the path of that.")
    if "mindspeed_llm" not in found and not any(found["mindspeed"].glob("megatron_adaptor*")):
        # Stock Megatron would be judged in its name.
        raise AgainstError(f"{found['mindspeed']} has no megatron_adaptor, through which MindSpeed patches Megatron.")
    llm = Checkout.at(found["mindspeed_llm"]) if "mindspeed_llm" in found else None
    against = Against(Checkout.at(found["mindspeed"]), llm, Checkout.at(_megatron(megatron, list(found.values()))))
    _check_megatron(against, training)
    return against


def _packages(option: str, given: str | Path, names: Sequence[str]) -> list[Path]:
    path = Path(os.path.realpath(os.path.expanduser(given)))
    if not str(given) or not os.path.isdir(path):
        raise AgainstError(f"{option} {str(given)!r} {'is no folder' if os.path.isfile(path) else 'does not exist'}.")
    if not os.access(path, os.R_OK | os.X_OK):
        raise AgainstError(f"{option} {given} cannot be read.")
    # Inside first: a checkout may have its package's name.
    candidates = [path / name for name in names if (path / name).is_dir()] or [path] * (path.name in names)
    if packages := [package for package in candidates if _has_code(package)]:
        return packages
    if candidates and option == "--against":
        raise AgainstError(
            f"{option} {given}: {candidates[0].name} there is empty, like the placeholder of that name on PyPI. "
            f"Give a checkout of https://gitcode.com/Ascend/{_TITLES[candidates[0].name]}, or an install of one."
        )
    wanted = "megatron/core" if option == "--megatron" else " or ".join(names)
    raise AgainstError(
        f"{option} {given} holds no package {wanted}. Give a checkout, or the folder it is installed in."
    )


def _has_code(package: Path) -> bool:
    if package.name == "megatron":
        return (package / "core" / "__init__.py").is_file()
    return any(path.name != "__init__.py" for path in package.rglob("*.py"))


def _megatron(given: str | Path | None, theirs: Sequence[Path]) -> Path:
    if given is not None:
        (package,) = _packages("--megatron", given, ("megatron",))
        if _holds_torch(package.parent) and package.parent not in [Path(folder).resolve() for folder in sys.path]:
            raise AgainstError(
                f"--megatron {given} belongs to another Python, whose torch would replace this one's. "
                "Give a checkout of Megatron-LM, or run mindspeed-verify with that Python."
            )
        return package
    # MindSpeed-LLM has its users copy Megatron's package into its checkout.
    beside = [package.with_name("megatron") for package in theirs if not _holds_torch(package.parent)]
    if found := next(filter(_has_code, beside), None) or _importable_megatron():
        return found
    raise AgainstError("Megatron is not installed. Give --megatron PATH, a checkout of Megatron-LM.")


def _importable_megatron() -> Path | None:
    spec = find_spec("megatron")
    folders = (spec.submodule_search_locations or []) if spec else []
    return next(filter(_has_code, (Path(folder).resolve() for folder in folders if os.path.isdir(folder))), None)


def _holds_torch(root: Path) -> bool:
    return (root / "torch").is_dir()


def _check_megatron(against: Against, training: bool) -> None:
    megatron, wanted = against.megatron, releases.megatrons_for(against.mindspeed.package)
    advice = (
        f"Give --megatron PATH, a checkout of Megatron-LM {wanted[0] if wanted else megatron.version or ''}".strip()
    )
    if wanted and megatron.version and megatron.version.split(".")[:2] not in [each.split(".")[:2] for each in wanted]:
        raise AgainstError(
            f"The MindSpeed in {against.mindspeed.root} is for Megatron {' or '.join(wanted)}, "
            f"but {megatron.package} is {megatron.version}. {advice}."
        )
    if training and not (megatron.package / "training").is_dir():
        raise AgainstError(f"{megatron.package} has no megatron.training, which its wheel leaves out. {advice}.")
