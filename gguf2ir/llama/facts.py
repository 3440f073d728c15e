"""What both processes know of a model that llama.cpp has loaded."""

from dataclasses import dataclass

SUPPRESSION = -3e4  # Added to the logit of a suppressed token. llama.cpp's infinity would make NaNs, and this fits f16.


@dataclass(frozen=True)
class ModelFacts:
    window: int  # of sliding-window attention; 0 without one
    vocabulary_size: int
    has_encoder_and_decoder: bool
    is_diffusion: bool
    notices: tuple[str, ...] = ()  # what llama.cpp warned of, while loading, that lowers the quality of answers
