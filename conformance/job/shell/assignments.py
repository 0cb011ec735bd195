"""`NAME=value`, alone and after `export` and its relatives."""

import re
from itertools import permutations

from conformance.job.shell.state import TRUE, State
from conformance.job.shell.syntax import ASSIGNMENT, NAME, Node
from conformance.job.shell.unresolved import mark
from conformance.job.shell.words import Expander


def assign(node: Node, expand: Expander, state: State) -> None:
    _store(*_expanded(node, expand), state)


def declare(nodes: list[Node], expand: Expander, state: State) -> str:
    """All words are expanded before any is assigned."""
    keyword, words = nodes[0].text, list[tuple[str, list[str] | None]]()
    for node in nodes[1:]:
        words += [_expanded(node, expand)] if ASSIGNMENT.match(node.text) else [(w, None) for w in expand.words([node])]
    options = "".join(word[1:] for word, _ in words if word.startswith("-")) + "r" * (keyword == "readonly")
    frames = [scope for scope in state.scopes if "(function)" in scope]
    # Except for arrays, which are assigned on the way.
    mixes_arrays = any(a.parts[-1].kind == "array" and "$" in b.text for a, b in permutations(nodes[:50], 2))
    if set(options) - set("agxilurA") or (keyword == "local" and not frames) or mixes_arrays:
        state.give_up(f"this `{keyword}`")
    for word, elements in words:
        if not (name := re.match(rf"{NAME}(?=\+?=(?!\()|\[|\Z)", word)):
            if not word.startswith("-"):
                state.doubt_all()
            continue
        is_local = frames and keyword not in ("export", "readonly") and "g" not in options
        hiding = [scope for scope in state.scopes[1:] if name[0] in scope]
        if any("(function)" not in scope or "g" in options for scope in hiding):
            state.give_up(f"declaring the temporary or local {name[0]}")
        if is_local:
            frames[-1].setdefault(name[0], None)
        if kinds := re.sub("[^iluA]", "", options):
            state.attributes[name[0]] = state.attributes.get(name[0], "") + kinds
        _store(word, elements, state)
        if "r" in options:
            state.attributes[name[0]] = "r"
    return TRUE


def _expanded(node: Node, expand: Expander) -> tuple[str, list[str] | None]:
    """The word, and the elements if it assigns an array."""
    if node.parts[-1].kind != "array":
        return expand.string(node), None
    elements = node.parts[-1].parts
    has_keys = any(re.match(r"\[.*\]\+?=", element.text) for element in elements)
    return node.text.partition("(")[0], [mark(node.text, node.place)] if has_keys else expand.words(elements)


def _store(word: str, elements: list[str] | None, state: State) -> None:
    if found := ASSIGNMENT.match(word):
        name, index, appends = found.groups()
        before = state.get(name) or [] if appends or index else state.scope_of(name).get(name) or []
        if index or (appends and name in state.attributes):
            state.set(name, [mark(f"${name}", state.place)])
        elif elements is not None:
            state.set(name, before + elements if appends else elements)
        else:
            state.set(name, ["".join(before[:1] if appends else ()) + word[found.end() :], *before[1:]])
