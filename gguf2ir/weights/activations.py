"""The size of the groups in which the CPU plugin rounds activations to 8 bits, as it does when it computes in f32.

One size serves the whole model. Larger groups are faster, but a matrix whose own groups are smaller loses the integer
kernel, and is then much slower on a prompt.
"""

from collections.abc import Iterable

from gguf2ir.weights.layout import Shift
from gguf2ir.weights.profile import Role
from gguf2ir.weights.stored import Stored

OPTION = "DYNAMIC_QUANTIZATION_GROUP_SIZE"
PLUGINS_GROUP = 32
_SMALL_GROUP, _LARGE_GROUP = 16, 64
# A size pays while no more than this share of the weights loses the integer kernel by it.
_MOST_LEFT_OUT = {_LARGE_GROUP: 0.05, PLUGINS_GROUP: 0.5}


def activation_group(matrices: Iterable[Stored]) -> int:
    """The fastest size. It is coarser than the plugin's own only in a model whose weights are rounded anyway."""
    products = [stored for stored in matrices if _has_integer_kernel(stored)]
    total = sum(map(_weights, products))
    sizes = [PLUGINS_GROUP] if all(stored.choice.exact for stored in products) else [_LARGE_GROUP, PLUGINS_GROUP]
    for size in sizes:
        left_out = sum(_weights(stored) for stored in products if stored.choice.layout.group % size)
        if left_out <= _MOST_LEFT_OUT[size] * total:
            return size
    return _SMALL_GROUP


def _has_integer_kernel(stored: Stored) -> bool:
    """Experts have a kernel of their own, and an image encoder keeps the plugin's setting."""
    layout = stored.choice.layout
    return (
        layout.element[0] in "iu"
        and layout.group % _SMALL_GROUP == 0
        and layout.shift is not Shift.float_zero_point
        and len(stored.shape) == 2
        and bool(stored.roles - {Role.embedding, Role.encoder})
    )


def _weights(stored: Stored) -> int:
    return stored.rows.count * stored.rows.columns
