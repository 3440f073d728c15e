"""From the traces of an image encoder to the typed graph, in which a token is a patch, or a block of patches."""

from gguf2ir.lift.image.rules import PATCHES, lift_encoder

__all__ = ["PATCHES", "lift_encoder"]
