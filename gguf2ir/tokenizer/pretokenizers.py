"""How each of llama.cpp's BPE pre-tokenizers cuts text into words.

The patterns say what llama.cpp does, which is not always what the model's own tokenizer does: it cannot tell upper
from lower case beyond ASCII, and some of its splitters are written by hand. They are valid in both PCRE2 (OpenVINO)
and Oniguruma (tokenizer.json). Repeated groups are avoided or possessive, since PCRE2 gives up silently when its
backtracking stack is full.
"""

from dataclasses import dataclass
from enum import Enum, auto

from gguf2ir.tokenizer.patterns import SPACE, code_points
from gguf2ir.tokenizer.vocabulary import Spelling

_S, _NOT_S = f"[{SPACE}]", f"[^{SPACE}]"
_L, _M, _N, _P, _SYMBOL = (rf"\p{{{category}}}" for category in "LMNPS")

_CONTRACTION = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = rf"[^\r\n{_L}{_N}]?"
_WORD = f"{_LEAD}{_L}+"
_MARKED_WORD = f"{_LEAD}[{_L}{_M}]+"
_UP_TO_3_DIGITS = f"{_N}{{1,3}}"
_DIGITS_BY_THOUSANDS = f"{_UP_TO_3_DIGITS}(?=(?:{_N}{{3}})*+(?!{_N}))"
_OTHER = f" ?[^{SPACE}{_L}{_N}]+"
_OTHER_TO_LINE_END = rf"{_OTHER}[\r\n]*"
_OTHER_TO_SLASH = rf"{_OTHER}[\r\n/]*"
_SIGNS = f" ?[{_P}{_SYMBOL}]+"
_LINE_ENDS = rf"{_S}*[\r\n]+"
_GAP = f"{_S}+(?!{_NOT_S})|{_S}+"
_LINES = r"[^\n]+|\n+"

_NOT_LOWER = rf"[^a-z{_N}{_P}{_SYMBOL}\p{{Z}}\p{{C}}]"
_NOT_UPPER = rf"[^A-Z{_N}{_P}{_SYMBOL}\p{{Z}}\p{{C}}]"
_CASED_WORD = f"{_LEAD}(?:{_NOT_LOWER}*{_NOT_UPPER}+|{_NOT_LOWER}+)"
_SIGN_THEN_WORD = rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n{_L}{_P}{_SYMBOL}]?[{_L}{_M}]+"

_HAN = code_points("3400-4DBF 4E00-9FFF F900-FAFF 20000-2A6DF 2A700-2EBEF 2F800-2FA1F")
_HAN_AND_KANA = f"[{code_points('3040-30FF 4E00-9FA5')}]+"
# U+0800 to U+9FA5 and Hangul. llama.cpp lets no range match a space.
_EASTERN = f"[{code_points('800-167F 1681-1FFF 200B-2027 202A-202E 2030-205E 2060-2FFF 3001-9FA5 AC00-D7FF')}]+"
_ASIAN = code_points(
    "E40-EFF 1000-109F 1100-11FF 1780-17FF 2F00-2FDF 3040-30FF 3400-4DBF 4E00-D7FF E000-FAFF FF65-FF9F"
)
_CASED_LETTERS = code_points(
    "41-5A 61-7A B5 C0-D6 D8-F6 F8-1BA 1BC-1BF 1C4-293 295-2AF 370-373 376-377 37B-37D 37F 386 388-38A 38C 38E-3A1 "
    "3A3-3F5 3F7-481 48A-52F 531-556 10A0-10C5 13A0-13F5 13F8-13FD 1C90-1CBA 1CBD-1CBF 1D00-1D2B 1D6B-1D77 1D79-1D9A "
    "1E00-1F15 1F18-1F1D 1F20-1F45 1F48-1F4D 1F50-1F57 1F59 1F5B 1F5D 1F5F-1F7D 1F80-1FB4 1FB6-1FBC 1FBE 1FC2-1FC4 "
    "1FC6-1FCC 1FD0-1FD3 1FD6-1FDB 1FE0-1FEC 1FF2-1FF4 1FF6-1FFC 2102 2107 210A-2113 2115 2119-211D 2124 2126 2128 "
    "212A-212D 212F-2134 2139 213C-213F 2145-2149 214E 2183-2184 2C00-2C7B 2C7E-2CE4 2CEB-2CEE 2CF2-2CF3 A640-A66D "
    "A680-A69B A722-A76F A771-A787 A78B-A78E AB70-ABBF FB00-FB06 FB13-FB17 FF21-FF3A FF41-FF5A 10400-1044F "
    "104B0-104D3 104D8-104FB 10C80-10CB2 10CC0-10CF2 118A0-118DF 1E900-1E943"
)


def _words(*kinds: str) -> str:
    """One of `kinds`, else line ends, else spaces but for the last, which goes with the next word."""
    return "|".join((*kinds, _LINE_ENDS, _GAP))


_GPT2 = f"'(?:[stmd]|[rv]e|ll)| ?{_L}+| ?{_N}+|{_OTHER}|{_GAP}"
_LLAMA3 = _words(_CONTRACTION, _WORD, _UP_TO_3_DIGITS, _OTHER_TO_LINE_END)
_QWEN2 = _words(_CONTRACTION, _WORD, _N, _OTHER_TO_LINE_END)
_GPT4O = _words(f"{_CASED_WORD}(?:{_CONTRACTION})?", _UP_TO_3_DIGITS, _OTHER_TO_SLASH)
_TEKKEN = _words(_CASED_WORD, _N, _OTHER_TO_SLASH)
_DEEPSEEK3 = _words(_SIGN_THEN_WORD, rf"{_SIGNS}[\r\n]*")
_BLOOM = f" ?[^{SPACE}()|.,!?{code_points('60C 6D4 964 2026 3001-3002 FF0C')}]+"
_WORD_WITH_CONTRACTION = f"{_MARKED_WORD}(?:{_CONTRACTION})?"
# The first group of a number stays with the text before it.
_THOUSANDS = rf"\P{{N}}*+{_DIGITS_BY_THOUSANDS}|\P{{N}}+"
_HALVING_GAP = "|".join(f"{_S}{{{count}}}(?!{_NOT_S})" for count in (512, 256, 128, 64, 32, 16, 8, 4, "1,2"))


class Preparation(Enum):
    """What happens to the text before it is split."""

    NONE = auto()
    MARK_EACH_LINE = auto()
    DROP_JOINER_AFTER_BRACKET = auto()
    LOWER_AND_SQUEEZE = auto()


@dataclass(frozen=True)
class PreTokenizer:
    """Each pattern cuts the pieces that the one before left. Text between matches is a piece too."""

    patterns: tuple[str, ...]
    whole_words: str | None = None  # A piece that matches this and is a token is not built from merges.
    spelling: Spelling = Spelling.BYTES
    preparation: Preparation = Preparation.NONE
    has_unknown_token: bool = False


ANY_WORD = "(?s).*"
_NEWLINES = "\n+"

_BY_NAMES = {
    "default": PreTokenizer((f"[{_P}$+<=>^~|]+", _GPT2, f"{_N}+", "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum modern-bert roberta-bpe "
    "jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code": PreTokenizer((_GPT2,)),
    "starcoder refact command-r smollm codeshell exaone minerva-7b mellum2": PreTokenizer((_N, _GPT2)),
    "falcon": PreTokenizer((f"[{_P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "chameleon": PreTokenizer(
        ("<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]| {4}| {2}", _N, rf"[{_P}!-/:-@\[-`{{-~]", _GPT2)
    ),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2 glm4 glm5": PreTokenizer(
        (_LLAMA3,), ANY_WORD
    ),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer((_LLAMA3,)),
    "jais-2": PreTokenizer(
        ("|".join((_CONTRACTION, _WORD, _UP_TO_3_DIGITS, _OTHER_TO_LINE_END, _LINE_ENDS, _HALVING_GAP, _S)),)
    ),
    "k2-horizon": PreTokenizer(
        (_words(f"{_CONTRACTION}|'ſ", rf"{_LEAD}[{_L}{_M}\x{{200C}}\x{{200D}}]+", _UP_TO_3_DIGITS, _OTHER_TO_LINE_END),)
    ),
    "minicpm5": PreTokenizer((_UP_TO_3_DIGITS, _LLAMA3), ANY_WORD),
    "qwen2 deepseek-r1-qwen kormo f2llmv2 domyn-edge megrez stablelm2 hunyuan solar-open grok-2 "
    "bailingmoe bailingmoe2 llada-moe": PreTokenizer((_QWEN2,)),
    "qwen35": PreTokenizer((_words(_CONTRACTION, _MARKED_WORD, _N, rf" ?[^{SPACE}{_L}{_M}{_N}]+[\r\n]*"),)),
    "laguna": PreTokenizer((_LINES, _QWEN2)),
    "seed-coder": PreTokenizer((_words(_CONTRACTION, _WORD, _N, _OTHER),)),
    "ufakzeka": PreTokenizer((_words(_WORD, _N, _OTHER_TO_LINE_END),)),
    "exaone-moe": PreTokenizer(
        (_words(_CONTRACTION, f"{_LEAD}{_L}[{_L}{_M}]*+(?: {_L}[{_L}{_M}]*+)*+", _N, rf"{_OTHER}[\r\n/]?"),)
    ),
    "gpt-4o llama4 kanana2 talkie minimax-m2": PreTokenizer((_GPT4O,)),
    "inkling2 granite-embed-multi-97m": PreTokenizer((_GPT4O,), ANY_WORD),
    "tekken pixtral": PreTokenizer((_TEKKEN,), ANY_WORD),
    "tekken-num3": PreTokenizer((_words(_CASED_WORD, _DIGITS_BY_THOUSANDS, _OTHER_TO_SLASH),), ANY_WORD),
    "nemotron-3.5-embed": PreTokenizer((_TEKKEN,), ANY_WORD, preparation=Preparation.DROP_JOINER_AFTER_BRACKET),
    "tiny_aya cohere2moe": PreTokenizer((_THOUSANDS, _words(_WORD_WITH_CONTRACTION, _UP_TO_3_DIGITS, _OTHER_TO_SLASH))),
    "youtu": PreTokenizer(
        (
            f"[{code_points('3131-318E AC00-D7A3')}]+"
            f"|[{code_points('2014 2018-2019 201C-201D 2026 3001-303F FE30-FE4F FF01 FF0C FF1A-FF1B')}]+"
            f"|[{code_points('3105-312F')}]+|{_HAN_AND_KANA}",
            _words(_WORD_WITH_CONTRACTION, _N, _OTHER_TO_SLASH),
        ),
        ANY_WORD,
    ),
    "flint": PreTokenizer((_UP_TO_3_DIGITS, _HAN_AND_KANA, _words(_WORD_WITH_CONTRACTION, rf"{_SIGNS}[\r\n]*"))),
    "kimi-k2": PreTokenizer(
        (_words(f"[{_HAN}]+", rf"{_LEAD}[^\P{{L}}{_HAN}]+(?:{_CONTRACTION})?", _UP_TO_3_DIGITS, _OTHER_TO_LINE_END),)
    ),
    "deepseek-llm": PreTokenizer(
        (
            r"[\r\n]",
            f"{_S}?[{_CASED_LETTERS}]+",
            f"{_S}?[!-/:-~{code_points('2018-201F 3001-3002 FF01-FF0F FF1A-FF5E')}]+",
            rf"{_S}+\z",
            _EASTERN,
            f"{_N}+",
        )
    ),
    "deepseek-coder": PreTokenizer((r"[\r\n]", f"{_S}?{_L}+", f"{_S}?{_P}+", _EASTERN, _N)),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": PreTokenizer((_UP_TO_3_DIGITS, _HAN_AND_KANA, _DEEPSEEK3)),
    "spark2_5": PreTokenizer((_UP_TO_3_DIGITS, _HAN_AND_KANA, rf"{_SIGN_THEN_WORD}|{_SIGNS}|[\r\n]|{_GAP}", _N)),
    "afmoe": PreTokenizer((_THOUSANDS, f"[{_ASIAN}]+", _DEEPSEEK3)),
    "bloom poro-chat gpt3-finnish": PreTokenizer((_BLOOM,)),
    "viking": PreTokenizer((_BLOOM, _N)),
    "superbpe": PreTokenizer((f"{_N}+", f"{_N}+?(?=(?:[0-9]{{3}})++(?![0-9]))")),
    "zonos3": PreTokenizer((rf"{_UP_TO_3_DIGITS}| ?[^{SPACE}{_L}{_N}]{{2,}}[\r\n/]*| +(?!{_NOT_S})",)),
    "gemma4 granite-embed-multi-311m": PreTokenizer((_LINES,), _NEWLINES, Spelling.MARKED_SPACES),
    "sarvam-moe domyn-small": PreTokenizer((_LINES,), spelling=Spelling.MARKED_SPACES),
    "mmbert": PreTokenizer((r"▁[^▁\n]*|\n+",), _NEWLINES, Spelling.MARKED_SPACES, Preparation.MARK_EACH_LINE),
    "whitespace": PreTokenizer((f"{_NOT_S}+",), spelling=Spelling.PLAIN),
    "soprano": PreTokenizer(
        (_N, f"{_S}+|[{_L}{_N}_]+|[^{_L}{_N}_{SPACE}]+"),
        spelling=Spelling.PLAIN,
        preparation=Preparation.LOWER_AND_SQUEEZE,
        has_unknown_token=True,
    ),
}

PRE_TOKENIZERS = {name: pre_tokenizer for names, pre_tokenizer in _BY_NAMES.items() for name in names.split()}
