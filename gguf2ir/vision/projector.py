"""Reads a projector's header, and refuses one that GenAI cannot run or that belongs to another model."""

import math
import re
from dataclasses import dataclass, replace

from gguf2ir.errors import SourceError, UnsupportedModelError
from gguf2ir.results import ProjectorFacts
from gguf2ir.source import GgufModel
from gguf2ir.vision.families import CONTRACTS, FAMILIES, Contract, Family

_TEXT_ONLY = "the text model still exports without --mmproj"
_LARGEST = {"image_size": 4096, "patch_size": 56, "projector.scale_factor": 16}  # Test images are made from these.
_QWEN_TOKENS = (8, 4096)  # libmtmd's limits where a file states none. At the upper one, GenAI's mask takes 1 GB.
_GEMMA4_GRIDS = ((14, 20), (28, 10))  # GenAI scales every image to fill 280 tokens, which these do exactly.
_CAUSAL_GEMMA4_WIDTHS = (1536, 2560)  # libmtmd knows E2B and E4B by these, and keeps their images causal.


@dataclass(frozen=True)
class Projector:
    file: GgufModel
    kind: str  # its `clip.projector_type`
    model_type: str  # GenAI's
    notices: tuple[str, ...] = ()
    per_layer_width: int = 0  # of the language model's inputs for each layer

    @property
    def family(self) -> Family:
        return FAMILIES[self.kind]

    @property
    def contract(self) -> Contract:
        if self.kind == "gemma4v" and self.width in _CAUSAL_GEMMA4_WIDTHS:
            return replace(CONTRACTS[self.model_type], token_types=False)
        return CONTRACTS[self.model_type]

    def setting(self, key: str, default: int | None = None) -> int:
        value = self.file.integer(f"clip.vision.{key}")
        if value is None:
            value = default
        least = 0 if key == "block_count" else 1
        if value is None or not least <= value <= _LARGEST.get(key, value):
            raise _damaged(self.file, f"clip.vision.{key}")
        return value

    def channel_values(self, key: str) -> list[float]:
        """`image_mean` or `image_std`, for red, green and blue."""
        try:
            red, green, blue = (float(value) for value in list(self.file.metadata[f"clip.vision.{key}"])[:3])
        except (KeyError, TypeError, ValueError):
            raise _damaged(self.file, f"clip.vision.{key}") from None
        if not math.isfinite(red + green + blue) or (key == "image_std" and not red * green * blue):
            raise _damaged(self.file, f"clip.vision.{key}")
        return [red, green, blue]

    @property
    def patch_size(self) -> int:
        return self.setting("patch_size")

    @property
    def merge(self) -> int:
        """Patches along the side of one token."""
        return self.setting("projector.scale_factor", self.family.merge)

    @property
    def token_side(self) -> int:
        """In pixels."""
        return self.patch_size * self.merge

    @property
    def width(self) -> int:
        """Of an embedding. `projection_dim` would not do: in LLaVA's files it is that of CLIP's unused head."""
        tensor = next((self.file.tensors[name] for name in self.family.output if name in self.file.tensors), None)
        if tensor is None or len(tensor.shape) != 2:
            raise _damaged(self.file, f"tensor {self.family.output[-1]}")
        return tensor.shape[self.family.output_axis]

    @property
    def deepstack_layers(self) -> list[int]:
        """The layers whose features are added to the language model's first layers."""
        matches = (re.fullmatch(r"v\.deepstack\.(\d+)\.fc1\.weight", name) for name in self.file.tensors)
        return sorted(int(match[1]) for match in matches if match)

    @property
    def token_range(self) -> tuple[int, int]:
        """The fewest and most tokens for an image, or for a tile of it. Some shapes of image get a few less."""
        if self.family.adapter == "tiles":
            return ((self.setting("image_size") // self.token_side) ** 2,) * 2
        if self.family.adapter == "gemma4":
            return (math.prod(_GEMMA4_GRIDS[0]),) * 2
        least, most = self.stated_token_range
        return least, max(least, min(most, _QWEN_TOKENS[1]))

    @property
    def stated_token_range(self) -> tuple[int, int]:
        """Of an encoder for any size. Qwen3-VL's files allow so many tokens that a photograph would fill the memory."""
        area = self.token_side**2
        least = self.setting("image_min_pixels", _QWEN_TOKENS[0] * area)
        return -(-least // area), self.setting("image_max_pixels", _QWEN_TOKENS[1] * area) // area

    def probe_size(self, variant: int = 0) -> tuple[int, int]:
        """The height and width of a small image that neither GenAI nor `Mtmd` resizes."""
        if self.family.adapter == "tiles":
            return (self.setting("image_size"),) * 2
        if self.family.adapter == "gemma4":
            rows, columns = _GEMMA4_GRIDS[variant % 2]
        else:
            least, most = self.token_range
            rows = min(max(math.isqrt(least) + 1, 5) + variant % 2, math.isqrt(most))
            columns = min(rows + 1 + 2 * (variant % 2), most // rows)
        return rows * self.token_side, columns * self.token_side

    def describe(self) -> ProjectorFacts:
        return {
            "source": self.file.origin,
            "type": self.kind,
            "model_type": self.model_type,
            "parameters": sum(math.prod(each.shape) for name, each in self.file.tensors.items() if _sees(name)),
            "layers": self.setting("block_count"),
            "patch_size": self.patch_size,
            "image_size": self.setting("image_size") if self.family.adapter == "tiles" else None,
            "tokens": list(self.token_range),
        }


def most_tokens(facts: ProjectorFacts, height: int, width: int) -> int:
    """An upper bound on the tokens that GenAI makes of an image, without those that frame it."""
    fewest, most = facts["tokens"]
    if fewest == most:
        return most * FAMILIES[facts["type"]].most_tiles
    side = facts["patch_size"] * FAMILIES[facts["type"]].merge
    return min(max(math.ceil(height / side) * math.ceil(width / side), 4 * fewest), most)


def describe_projector(file: GgufModel, model: GgufModel) -> Projector:
    """`file` as the projector of `model`. Only headers are read."""
    kind = _supported_kind(file)
    family = FAMILIES[kind]
    is_claimed = any(model.architecture in each.model_types for each in FAMILIES.values())
    model_type = family.model_types.get(model.architecture if is_claimed else "*")
    if model_type is None:
        raise _mismatch(file, model, f"a projector of type {kind!r} does not go with {model.architecture!r}")
    notices = [family.notice] if family.notice else []
    if _handles_sound(file):
        notices.append("The projector's part for sound is left out: the export takes images and text.")
    per_layer_width = model.integer(f"{model.architecture}.embedding_length_per_layer_input") or 0
    projector = Projector(file, kind, model_type, tuple(notices), per_layer_width)
    _require_fit(projector, model)
    projector.describe()  # These refuse a damaged header.
    projector.channel_values("image_mean")
    projector.channel_values("image_std")
    if family.adapter == "qwen" and (stated := projector.stated_token_range[1]) > (most := projector.token_range[1]):
        notice = (
            f"A large image is scaled down to {most} tokens, where the projector allows {stated}, as memory grows "
            "with their square. To change that, edit max_pixels in processor_config.json."
        )
        return replace(projector, notices=(*notices, notice))
    return projector


def _supported_kind(file: GgufModel) -> str:
    if file.metadata.get("clip.has_vision_encoder") is not True:
        if _handles_sound(file):
            raise UnsupportedModelError(f"{file.origin} is for sound, which gguf2ir leaves out; {_TEXT_ONLY}.")
        if any(name.startswith("v.") for name in file.tensors):
            raise UnsupportedModelError(
                f"The image encoder in {file.origin} is not in llama.cpp's format; "
                f"pass the mmproj file from the model's GGUF repository, and note that {_TEXT_ONLY}."
            )
        raise SourceError(f"{file.origin} is no projector; --mmproj takes a file that is usually named mmproj-*.gguf.")
    kind = file.text("clip.projector_type") or file.text("clip.vision.projector_type")
    if kind not in FAMILIES:
        raise UnsupportedModelError(
            f"gguf2ir does not take projectors of type {kind!r}, only {', '.join(FAMILIES)}; {_TEXT_ONLY}."
        )
    if len(file.metadata.get("clip.vision.image_grid_pinpoints", ())):
        raise UnsupportedModelError(
            f"gguf2ir does not take projectors of type {kind!r} that cut an image into a grid of tiles, "
            f"as LLaVA-NeXT's and Granite's do; {_TEXT_ONLY}."
        )
    if len(file.paths) > 1:
        raise UnsupportedModelError(f"llama.cpp cannot load a projector in several parts, as {file.origin} is.")
    return kind


def _require_fit(projector: Projector, model: GgufModel) -> None:
    width, layers = (model.integer(f"{model.architecture}.{key}") for key in ("embedding_length", "n_deepstack_layers"))
    if projector.width != width:
        raise _mismatch(projector.file, model, f"its embeddings have {projector.width} values, and the model's {width}")
    if (given := len(projector.deepstack_layers)) != (layers or 0):
        raise _mismatch(projector.file, model, f"it has {given} deepstack layers, and the model takes {layers or 0}")
    for token in projector.family.frame:
        if token not in model.metadata.get("tokenizer.ggml.tokens", ()):
            raise _mismatch(projector.file, model, f"the model has no token {token}")


def _handles_sound(file: GgufModel) -> bool:
    return any(file.metadata.get(f"clip.has_{part}_encoder") is True for part in ("audio", "gen_audio"))


def _sees(tensor: str) -> bool:
    return tensor.startswith(("v.", "mm.")) and not tensor.startswith("mm.a.")


def _mismatch(file: GgufModel, model: GgufModel, reason: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{file.origin} is the projector of another model than {model.name}: {reason}. "
        f"Take the one from the model's own repository; {_TEXT_ONLY}."
    )


def _damaged(file: GgufModel, missing: str) -> SourceError:
    return SourceError(f"The projector {file.origin} has no valid {missing}; download or convert it again.")
