"""The exceptions that gguf2ir raises. Each message names the cause and, where there is one, the next step."""


class Gguf2irError(Exception):
    """Base of every failure that gguf2ir can explain. With `advice`, it reads "cause; advice."."""

    def __init__(self, cause: str, advice: str = "") -> None:
        super().__init__(*filter(None, (cause, advice)))
        self.cause, self.advice = cause, advice

    def __str__(self) -> str:
        return f"{self.cause}; {self.advice}." if self.advice else self.cause


class Aside(str):
    """A note on any exception that the command shows too, before the cause."""


class SourceError(Gguf2irError):
    """The model cannot be found or read, or is damaged."""


class UnsupportedModelError(Gguf2irError):
    """The model is sound, but gguf2ir cannot translate it faithfully."""


class OptionError(Gguf2irError):
    """An argument, or a file that one names, is not valid."""


class ProfileError(OptionError):
    """A profile is missing or holds a mistake."""


class OutputError(Gguf2irError):
    """The output folder cannot be written, or is not an export."""


class VerificationError(Gguf2irError):
    """The exported model disagrees with llama.cpp."""


class InstallationError(Gguf2irError):
    """The installed packages are missing, or do not fit together."""
