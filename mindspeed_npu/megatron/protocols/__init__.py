"""Our contract with Megatron: the parts of its objects that we use. Importing it loads neither torch nor Megatron.

The names are 0.16's. What another release lacks is read through `versions`, or with a default.
"""

from collections.abc import Callable
from typing import Any

# A function or method that a patch wraps. Its signature differs between releases.
Function = Callable[..., Any]
