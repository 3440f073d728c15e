"""Send a tool call, its result and the next answer through each chat template in a folder, such as llama.cpp's.

The templates are rendered in this process, so give only ones that you trust.
"""

import re
import tempfile
from pathlib import Path

import click

from gguf2ir.tokenizer.chat.engines import RenderError
from tests.tokenizer.round_trip import Model, round_trip

# With no vocabulary, the tokens that end generation are told by their names.
_STOP = re.compile(
    r"(?i)\[e~\[|<[^<>\s]*(?:end.of.(?:turn|text|sentence|msg)|im_end|eo[st]\b|eo[mt]_id|end_sampling|role_end"
    r"|message_sep|SPECIAL_12)[^<>\s]*>|<\|(?:calls?|return|observation)\|>|<\|tool_response>|<turn\|>|</assistant>"
)


def stops_in(source: str) -> tuple[str, ...]:
    ends_turns = "<|end|>" in source and "<|start|>" not in source and "<|begin|>" not in source
    return ("</s>", *["<|end|>"] * ends_turns, *dict.fromkeys(_STOP.findall(source)))


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("names", nargs=-1)
def main(folder: Path, names: tuple[str, ...]) -> None:
    paths = [x for x in sorted(folder.glob("*.jinja")) if not names or any(name in x.stem for name in names)]
    passed = 0
    for path in paths:
        source = path.read_text("utf-8")
        with tempfile.TemporaryDirectory() as empty:
            try:
                round_trip(Model.of(source, stops_in(source), Path(empty)))
                passed += 1
            except (AssertionError, RenderError) as error:
                click.echo(f"{path.stem}: {error}")
    click.echo(f"{passed} of {len(paths)} templates round-trip.")


if __name__ == "__main__":
    main()
