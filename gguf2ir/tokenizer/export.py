"""Write every tokenizer file of an export, and check the result.

OpenVINO and transformers are imported late: the template's sandbox imports this package too.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from gguf2ir import late
from gguf2ir.folder.manifest import ServedPairs, TokenizerRecord, write_json
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.llama.vocabulary import spell, token_roles
from gguf2ir.progress import Reporter
from gguf2ir.source import GgufModel
from gguf2ir.tokenizer.chat.markers import TEMPLATE_VERSION
from gguf2ir.tokenizer.chat.markup.record import record_of
from gguf2ir.tokenizer.chat.parsers import server_parsers
from gguf2ir.tokenizer.chat.request import Outcome
from gguf2ir.tokenizer.chat.templates import WrittenTemplates, has_template, write_templates
from gguf2ir.tokenizer.check import TokenizerCheck, hard_texts
from gguf2ir.tokenizer.generation import generation_config, preserved_tokens, with_end_of_turn
from gguf2ir.tokenizer.huggingface import CONFIG_NAME, tokenizer_config, write_tokenizer_json
from gguf2ir.tokenizer.recipe import recipe_for
from gguf2ir.tokenizer.vocabulary import GENERATION, Attribute, Framing, Vocabulary, framing_for


def write_tokenizer(
    model: GgufModel,
    folder: Path,
    llama: LlamaProcess,
    reporter: Reporter,
    *,
    task: str = GENERATION,
    context_length: int | None = None,
    tokenizer: str | None = None,
    chat_template: Path | None = None,
    image_tokens: Sequence[str] = (),
) -> TokenizerRecord:
    """`tokenizer` and `chat_template` replace those of the file. Each of `image_tokens` is made to encode to one id."""
    vocabulary = Vocabulary(model.metadata, llama.call(token_roles))
    is_comparable = bool(vocabulary.tokens)
    supplied = None
    if tokenizer is not None:
        supplied = late.supplied.SuppliedTokenizer(tokenizer)
        vocabulary = supplied.matched(vocabulary)
    context_length = context_length or model.integer(f"{model.architecture}.context_length")
    framing = framing_for(vocabulary, task, context_length)
    if supplied and not is_comparable:
        framing = supplied.framed(framing)

    original = vocabulary  # The check goes by what llama.cpp takes for special tokens.
    if task == GENERATION and is_comparable:
        vocabulary = vocabulary.without_guessed_end()
        if has_template(model, vocabulary, chat_template):
            vocabulary = vocabulary.with_writable_bos()

    with ThreadPoolExecutor(1) as pool:
        writing = None
        if task == GENERATION:
            writing = pool.submit(write_templates, folder, model, vocabulary, chat_template, reporter)
        elif chat_template:
            reporter.notice(
                f"The model's task is {task}, which has no use for --chat-template.", code="template-unused"
            )
        written = vocabulary if supplied else vocabulary.with_control_tokens(image_tokens)
        recipe = None if supplied else recipe_for(written)
        encoder = recipe and late.graphs.tokenizer_model(
            partial(late.encoder.encode, written, recipe, framing.parses_control), framing, written.pad
        )
    templates = writing.result() if writing else WrittenTemplates({})
    chat, preserved = templates.default or Outcome(""), []
    if writing:
        stopping = with_end_of_turn(vocabulary, chat.answer_ending)
        config = generation_config(model, stopping, context_length, bool(chat.conversations), reporter)
        write_json(folder / "generation_config.json", config)
        preserved = preserved_tokens(stopping, f"{chat.answer_markup}\n{chat.syntax.text}", model.generation_overrides)
    shown = written.showing(preserved)

    if recipe:
        late.graphs.save_models(
            encoder, late.graphs.detokenizer_model(shown, shown.pieces(recipe.spelling)), folder, shown
        )
        write_tokenizer_json(folder, shown, recipe, framing)
    elif supplied:
        rows = [[token] for token in range(len(shown.tokens))] if is_comparable else []
        supplied.write(folder, shown, framing, llama.call(spell, rows, keep_control=True))
    write_json(folder / CONFIG_NAME, tokenizer_config(vocabulary, framing))

    texts = _without_promoted(hard_texts(original, llama), original, written) if is_comparable else []
    check = TokenizerCheck(folder, llama, original, framing, preserved)
    check.require_single_tokens(image_tokens)
    differing = check.review(texts, supplied.encode if supplied else None, reporter) if texts else 0
    return TokenizerRecord(
        kind=recipe.kind.value if recipe else "supplied",
        pre_tokenizer=recipe.pre_tokenizer if recipe else None,
        bos_token_id=vocabulary.roles.bos,
        eos_token_id=vocabulary.roles.eos,
        pad_token_id=vocabulary.pad,
        preserved_token_ids=preserved,
        checked_texts=len(texts),
        differing_texts=differing,
        chat_templates=templates.states,
        chat_template_replaced=chat_template is not None,
        template_version=TEMPLATE_VERSION,
        parsers=server_parsers(chat.tool_call, chat.answer_markup, vocabulary.ids),
        reply_format=record_of(chat.syntax, chat.form) if templates.default else None,
        served_pairs=_served_pairs(framing) if framing.takes_pairs else None,
        pair_token_ids=_pair_token_ids(framing),
    )


def _without_promoted(texts: list[str], original: Vocabulary, written: Vocabulary) -> list[str]:
    """llama.cpp does not cut out the ordinary tokens that were made control tokens."""
    for token in written.having(Attribute.CONTROL):
        if token < len(original.tokens) and not original.special_text(token):
            texts = [text.replace(written.tokens[token], "") for text in texts]
    return texts


def _pair_token_ids(framing: Framing) -> dict[str, int]:
    """OpenVINO Model Server joins a pair as BOS query EOS SEP document EOS, with the ids in config.json."""
    if not (framing.takes_pairs and framing.between):
        return {}
    return {"eos_token_id": framing.between[0], "sep_token_id": framing.between[-1]}


def _served_pairs(framing: Framing) -> ServedPairs:
    if framing.pair_template:
        return "unformatted"
    is_same = len(framing.before) == 1 and len(framing.between) == 2 and framing.after == framing.between[:1]
    return "same" if is_same else "different"
