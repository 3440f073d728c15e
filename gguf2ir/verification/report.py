"""The result as one web page, with no script and nothing to fetch."""

from collections.abc import Sequence
from pathlib import Path

import jinja2

from gguf2ir.errors import OutputError
from gguf2ir.verification import tables
from gguf2ir.verification.plots import Plot, TokenPoint
from gguf2ir.verification.result import Verification


def write_report(path: Path, result: Verification, points: Sequence[TokenPoint]) -> None:
    # Names, tokens and templates come from the model's file, so everything is escaped.
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    template = environment.from_string(Path(__file__).with_suffix(".html.jinja").read_text("utf-8"))
    errors = [site[key] for site in result.layers for key in ("error", "limit") if site[key] is not None]
    page = template.render(
        result=result,
        tables=tables,
        points=points,
        layer_plot=Plot(len(result.layers), errors),
        token_plot=Plot(len(points), [point.value for point in points]),
    )
    try:
        path.write_bytes(page.encode(errors="replace"))
    except OSError as error:
        raise OutputError(f"Cannot write the report {path}: {error.strerror}.") from error
