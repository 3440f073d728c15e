"""An exported tokenizer beside llama.cpp's, without the cost of a new llama.cpp process for each."""

from functools import cached_property

from gguf2ir.llama.vocabulary import spell, tokenize


def load_and_free(session, path, function, /, *args, **kwargs):
    """Runs in the llama.cpp process, on another file than its own."""
    import llama_cpp

    session.kept["last"] = other = object.__new__(type(session))  # llama.cpp keeps its log callback, even on failure.
    other.__init__([str(path)], vocab_only=True)
    try:
        return function(other, *args, **kwargs)
    finally:
        llama_cpp.llama_model_free(other.model)


class Oracle:
    """Stands in for a `LlamaProcess` that has loaded `path`."""

    def __init__(self, process, path):
        self._process, self.path = process, path

    def call(self, function, *args, **kwargs):
        return self._process.call(load_and_free, self.path, function, *args, **kwargs)

    def encode(self, texts, add_special=False, parse_control=True):
        return self.call(tokenize, texts, add_special, parse_control)

    def decode(self, rows, keep_control=False):
        return [text.decode(errors="replace") for text in self.call(spell, rows, keep_control)]


class Exported:
    def __init__(self, llama, folder, **options):
        from gguf2ir.progress import Reporter
        from gguf2ir.source import open_gguf
        from gguf2ir.tokenizer.export import write_tokenizer

        self.llama, self.folder, reporter = llama, folder, Reporter()
        with open_gguf(llama.path) as model:
            model.generation_overrides = options.pop("overrides", {})
            model.chat = options.pop("chat", model.chat)
            self.report = write_tokenizer(model, folder, llama, reporter, **options)
        self.notices = [notice for notice in reporter.notices if "has no chat template" not in notice]

    @cached_property
    def genai(self):
        import openvino_genai

        return openvino_genai.Tokenizer(self.folder)

    def encode(self, texts, **options):
        from gguf2ir.tokenizer.check import unpadded

        return unpadded(self.genai.encode(texts, **options))

    def stream(self, row):
        import openvino_genai

        chunks = []
        streamer = openvino_genai.TextStreamer(self.genai, chunks.append)
        for token in row:
            streamer.write(token)
        streamer.end()
        return chunks

    def encode_with_transformers(self, texts, **options):
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self.folder)(texts, verbose=False, **options)["input_ids"]


def mismatches(texts, found, expected):
    """The shortest few texts that differ: a clearer failure than two long lists."""
    return sorted((text for text, a, b in zip(texts, found, expected, strict=True) if a != b), key=len)[:3]
