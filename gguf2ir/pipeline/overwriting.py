"""What `--overwrite` refuses before any work, as the user would lose something without having asked to."""

from gguf2ir.errors import OptionError
from gguf2ir.folder.config import CONFIG_NAME
from gguf2ir.folder.manifest import GENERATION_NAME, MODEL_NAME
from gguf2ir.folder.staging import Staging
from gguf2ir.options import Options

_USUAL_NAMES = (MODEL_NAME, "openvino_model.bin", CONFIG_NAME, GENERATION_NAME, "tokenizer.json")


def require_replaceable(staging: Staging, options: Options) -> None:
    if options.tokenizer_only:
        return
    staging.require_names(_USUAL_NAMES)
    device = staging.earlier_manifest().get("device", "CPU")
    if device != "CPU" and not (options.device or options.profile):
        raise OptionError(
            f"{staging.output} holds an export for the {device}, and this one would be for the CPU",
            f"add --device {device}, or --device CPU if that is meant",
        )
