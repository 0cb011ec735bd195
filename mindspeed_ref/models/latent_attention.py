"""Multi-latent attention's queries, keys and values. Shapes: S tokens, B rows, N heads."""

from collections.abc import Callable

import torch
from torch import Tensor

Map = Callable[[Tensor], Tensor]


def project(
    x: Tensor, to_query: Map, kv_down: Map, kv_up: Map, rotate: Map, *, heads: int, rotary_width: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Takes [S, B, hidden] and returns three [S, B, N, width]. `to_query` and `kv_up` include their norms.

    The last `rotary_width` channels of a query and a key carry the position. All heads share that part of the key,
    which skips the latent. `rotate` must pair neighbouring channels.
    """
    query, down = to_query(x).unflatten(-1, (heads, -1)), kv_down(x)
    content = query.shape[-1] - rotary_width
    key_and_value = kv_up(down[..., :-rotary_width]).unflatten(-1, (heads, -1))
    shared = rotate(down[..., None, -rotary_width:]).expand(-1, -1, heads, -1)
    return (
        torch.cat([query[..., :content], rotate(query[..., content:])], dim=-1),
        torch.cat([key_and_value[..., :content], shared], dim=-1),
        key_and_value[..., content:],
    )
