"""How a conversation that is too long is shortened, by MindSpeed-LLM's rule."""

import numpy as np
from numpy.typing import NDArray

# The label of a prompt's tokens, and of padding.
IGNORED = -100


def cut_turns(labels: NDArray[np.int64], limit: int, efficient_eos: bool) -> NDArray[np.int64]:
    """The places to keep. Turns are kept whole while they fit; the next loses the ends of its prompt and answer."""
    edges = np.flatnonzero(np.diff(labels == IGNORED, prepend=False))
    prompts, answers = edges[::2], edges[1::2]
    if labels[0] != IGNORED or not len(answers):
        return np.arange(limit)
    # Such a template keeps a place for the closing end token, and counts a prompt's last token with the answer.
    closing = [len(labels) - 1] if efficient_eos else []
    kept: list[int] = []
    for prompt, answer, end in zip(prompts, answers - len(closing), [*prompts[1:], len(labels)], strict=False):
        room = limit - len(closing) - len(kept)
        if room <= 0:
            break
        of_answer = min(end - answer, _answers_share(answer - prompt, end - answer, room))
        kept += [*range(prompt, min(answer, prompt + room - of_answer)), *range(answer, answer + of_answer)]
    return np.array(kept + closing)


def _answers_share(prompt: int, answer: int, room: int) -> int:
    """A part that takes less than half of the room stays whole. Otherwise both shrink in proportion."""
    if 2 * answer < room:
        return answer
    return room - prompt if 2 * prompt < room else int(room * (answer / (prompt + answer)))
