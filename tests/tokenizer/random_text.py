"""Seeded texts made of what pre-tokenizers disagree about."""

import random

_ALPHABETS = (
    "abcdelmrstv",
    "ABDELMRSTV",
    "0123456789",
    "٣٤५７²½Ⅻ",
    "éÉßſİıǅµªʰ",
    "привЕТ",
    "Σςοδό",
    "שלמرحب،۔",
    "नमस्ते।",
    "สวัดี",
    "你好世界𠮷㐀豈々〇",
    "こんカターｶㄅ",
    "안녕ㄱᄀ",
    "。，、！：…“’—（",
    "\u0301\u0343\u20dd\ufe0f\u200c\u200d",
    "🙂👍🏽🇯❤©€→",
    " ",
    " \t\n\r",
    "\n",
    "\r\n/",
    "\u00a0\u2003\u3000\u2028\x85\x0b\x0c\x1c\u180e\u200b\ufeff",
    "!\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~",
    "=-.",
    "\x00\x01\x7f\u00ad\ue000\ufffd▁",
)
_WORDS = (
    *(f"'{ending}" for stem in ("s", "t", "re", "ve", "m", "ll", "d") for ending in (stem, stem.upper(), stem.title())),
    *("'ſ", "’s", " the", " The", "camelCase", "<sentinel:12>", "IMGIMGABZ", "[\u200c", "<0x41>", "##", " ", " ", "  "),
)


def random_texts(count, seed=0, extra_words=()):
    rng = random.Random(seed)

    def piece():
        kind = rng.random()
        if kind < 0.3:
            return rng.choice((*_WORDS, *extra_words))
        alphabet = rng.choice(_ALPHABETS if kind < 0.7 else (*_ALPHABETS[:3], " ", "\n"))
        if kind > 0.97:
            return rng.choice(alphabet) * rng.randint(4, 40)
        return "".join(rng.choices(alphabet, k=rng.choice((1, 1, 2, 3, 4, 7))))

    return ["".join(piece() for _ in range(rng.randint(1, 14))) for _ in range(count)]
