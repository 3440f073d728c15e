"""The layer that a tensor belongs to, by its name."""

import re

_IN_LAYER = re.compile(r"blk\.(\d+)\.")


def layer_of(tensor: str) -> int | None:
    return int(match[1]) if (match := _IN_LAYER.match(tensor)) else None
