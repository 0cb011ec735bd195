"""The manual's snippets run, its commands parse, and what it points to exists."""

import argparse
import pkgutil
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from conformance import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# One process for all, since importing torch and Megatron costs more than any snippet. enable() patches that process.
RUN_SNIPPETS = """
import pathlib, runpy, mindspeed_npu
for snippet in sorted(pathlib.Path().glob("*.snippet")):
    runpy.run_path(str(snippet))
    mindspeed_npu.disable()
    mindspeed_npu.transformers.disable()
"""


def blocks(page, *languages):
    return [code for language, code in FENCE.findall(page.read_text("utf-8")) if language in languages]


def prose(page):
    return FENCE.sub("", page.read_text("utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_python_snippets_run(tmp_path):
    snippets = [(page, code) for page in PAGES for code in blocks(page, "python")]
    assert snippets
    for number, (page, code) in enumerate(snippets):
        (tmp_path / f"{page.stem}-{number}.snippet").write_text(code, "utf-8")
    # The reader's checkout of Megatron-LM.
    (tmp_path / "Megatron-LM").mkdir()
    (tmp_path / "Megatron-LM" / "pretrain_gpt.py").touch()
    program = f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{RUN_SNIPPETS}"
    run = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, timeout=400)
    assert run.returncode == 0, run.stderr[-3000:]


class Parsed(BaseException):
    """Stops a command once it has read its command line, with the words that it did not know."""


def test_commands_parse(tmp_path, monkeypatch):
    parse = argparse.ArgumentParser.parse_known_args

    def parse_and_stop(*arguments, **keywords):
        raise Parsed(parse(*arguments, **keywords)[1])

    monkeypatch.setattr(argparse.ArgumentParser, "parse_known_args", parse_and_stop)
    monkeypatch.setattr(cli, "remove_stale_reports", lambda arguments: None)
    monkeypatch.chdir(tmp_path)
    for page in PAGES:
        shell = "".join(blocks(page, "sh", "console")).replace("\\\n", " ")
        lines = re.findall(r"(?:mindspeed-verify|-m conformance) (.*)", shell)
        # The changelog leaves words out.
        lines += [line for line in re.findall(r"`mindspeed-verify ([^`]*)`", prose(page)) if "..." not in line]
        for line in lines:
            with pytest.raises(Parsed) as stop:
                cli.main(shlex.split(line, comments=True))
            assert stop.value.args == ([],), f"{page.name}: {line}"


def test_links_lead_somewhere():
    linked = set()
    for page in PAGES:
        for link in re.findall(r'(?:\]\(|src=")(?!https://)([^)"]+)', prose(page)):
            path, _, anchor = link.partition("#")
            target = (page.parent / path).resolve() if path else page
            assert target.exists(), f"{page.name}: {link}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {link}"
            linked.add(target)
    assert not {page.resolve() for page in PAGES[1:]} - linked


def test_mentioned_paths_and_names_exist():
    packages = "conformance|mindspeed_npu|mindspeed_ref"
    for page in PAGES:
        # MindSpeed-LLM's examples are under examples/mcore.
        text = re.sub(r"examples/mcore\S*", "", page.read_text("utf-8"))
        for path in re.findall(rf"(?<![\w/.-])(?:{packages}|docs|examples|tests|tools|\.ci)/[\w/.-]*[\w/]", text):
            assert (ROOT / path).exists(), f"{page.name}: {path}"
        for name in re.findall(rf"`(?:with |@)?((?:{packages})(?:\.\w+)+)", prose(page)):
            if name != "mindspeed_npu.megatron_adaptor":  # Its import would patch this process.
                pkgutil.resolve_name(name)


def test_pages_that_the_source_names_exist():
    for folder in ("benchmarks", "conformance", "examples", "mindspeed_npu", "mindspeed_ref", "tests", "tools"):
        for source in (ROOT / folder).rglob("*.py"):
            for page in re.findall(r"\bdocs/[\w/-]+\.md", source.read_text("utf-8")):
                assert (ROOT / page).exists(), f"{source}: {page}"
