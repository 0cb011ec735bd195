"""Puts the ranks' pieces together again, element by element and with no fingerprint between."""

from collections import defaultdict
from contextlib import contextmanager

import torch

from conformance import locate


@contextmanager
def collecting(model):
    """Yields this rank's pieces: those of the passes within, then the gradients and weights."""
    layout, found = locate.Layout(model), []

    def keep(piece):
        if piece is not None:
            found.append(piece._replace(values=piece.values.detach().to("cpu", torch.float64, copy=True)))

    with locate.Taps(model, lambda tap, tensor: keep(layout.of_tap(tap, tensor))):
        yield found
    for piece in (*layout.gradients(), *layout.weights()):
        keep(piece)


def assembled(ranks_pieces):
    """By point, the whole tensor summed over its samples, their number, and whether all replicas agree."""
    parts, counts, unplaced = defaultdict(lambda: defaultdict(dict)), defaultdict(lambda: defaultdict(int)), set()
    for rank, pieces in enumerate(ranks_pieces):
        for point, values, placement in pieces:
            if placement is None:
                unplaced.add(point)
                continue
            shape = list(placement.shape)
            if placement.samples is not None:
                counts[point][placement.piece.partition("|")[0], rank] += values.shape[placement.samples]
                values, shape[placement.samples] = values.sum(placement.samples, keepdim=True), 1
            axes = [
                torch.arange(n) if own is None else own for n, own in zip(values.shape, placement.index, strict=True)
            ]
            whole = parts[point][placement.piece].setdefault(rank, torch.zeros(shape, dtype=torch.float64))
            whole[torch.meshgrid(*axes, indexing="ij") if axes else ()] += values * placement.scale
    wholes = {}
    for point in parts.keys() - unplaced:
        replicas = [list(each.values()) for each in parts[point].values()]
        samples = sum({data: count for (data, _), count in counts[point].items()}.values())
        agree = all(close(other, first) for first, *others in replicas for other in others)
        wholes[point] = sum(each[0] for each in replicas), samples, agree
    return wholes


def close(actual, expected):
    return (actual - expected).norm() <= 1e-4 * expected.norm() + 1e-8


def compared(ranks_pieces, one_ranks):
    """The points that equal one rank's, those that do not, and those of its that could not be compared."""
    ours, theirs = assembled(ranks_pieces), assembled(one_ranks)
    alike = {
        point
        for point in ours.keys() & theirs.keys()
        if (ours[point][0].shape, ours[point][1]) == (theirs[point][0].shape, theirs[point][1])
    }
    same = {point for point in alike if ours[point][2] and close(ours[point][0], theirs[point][0])}
    return same, sorted(alike - same), sorted(theirs.keys() - alike)
