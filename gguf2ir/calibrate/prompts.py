"""How the texts that a model samples for itself begin. They only spread it over subjects, styles and languages."""

from gguf2ir.calibrate.dataset import Passage


def _asked(question: str) -> Passage:
    return (("user", question),)


# Any sixteen in a row are a fair mixture.
PROMPTS: tuple[Passage, ...] = (
    "The history of the city begins",
    "def parse_arguments(",
    "She opened the door and",
    _asked("Explain how vaccines work."),
    "In this paper we",
    "1. Definitions. In this agreement,",
    "Die Geschichte der Stadt",
    _asked("Write a Python function that merges two sorted lists, and test it."),
    "Officials said on Tuesday that",
    "To install the package,",
    "近年来，",
    _asked("A train covers 210 km in 2.5 hours. How long does it need for 378 km? Show each step."),
    "Patients with",
    "I have been thinking about",
    "The company reported",
    _asked("Write a short story about a lighthouse keeper."),
    "Theorem. Let",
    "#include <",
    "Chapter 3\n\nIt was",
    _asked("What caused the fall of the Roman Republic?"),
    "Photosynthesis is",
    "El gobierno anunció",
    "The match ended",
    _asked("Write a polite email that asks for a refund."),
    "Philosophers have long",
    '{"id":',
    "Ingredients:",
    _asked("Quels sont les avantages de l'énergie solaire ?"),
    "The court held that",
    "В последние годы",
    "The album was released",
    _asked("Compare renting and buying a home."),
    "A network protocol",
    "When two particles",
    "Honestly, I",
    _asked("Write an SQL query that finds the ten best customers, and explain it."),
    "The river rises",
    "| Year |",
    "Dear colleagues,",
    _asked("请介绍一下人工智能的发展。"),
)
