"""`gguf2ir serve`."""

from contextlib import suppress
from typing import Any

import click

from gguf2ir import late
from gguf2ir.cli import options
from gguf2ir.cli.models import open_model
from gguf2ir.cli.terminal import ProgressDisplay, echo
from gguf2ir.errors import OptionError
from gguf2ir.generation.generator import Generator
from gguf2ir.progress import Progress
from gguf2ir.runtime.machine import recipe_here
from gguf2ir.runtime.reply_format import reply_format
from gguf2ir.system.child import wait_for


@click.command("serve", short_help="Serve a model to OpenAI's and Anthropic's clients.")
@click.argument("model")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, metavar="N", help="Default: 8000.")
@click.option("--host", default="127.0.0.1", metavar="ADDRESS", help="Default: 127.0.0.1. Any other needs a key.")
@click.option("--api-key", envvar="GGUF2IR_API_KEY", metavar="KEY", help="Require this key. Default: GGUF2IR_API_KEY.")
@options.running_device_option
@options.max_prompt_option
@options.property_option
def serve_command(
    model: str,
    port: int,
    host: str,
    api_key: str | None,
    device: str | None,
    max_prompt: int | None,
    properties: dict[str, Any],
) -> None:
    """Serve MODEL: an exported folder, or any source of `export`, which is exported once and stored.

    Ctrl-C stops the server.
    """
    if api_key is not None and not (api_key.isascii() and api_key.isprintable() and api_key.split() == [api_key]):
        raise OptionError("The API key is empty, or cannot be sent in a header", "use ASCII without spaces")
    with late.listening.listen(host, port, api_key) as listener:
        export, device = open_model(model, device, properties)
        # Any client may ask for sampling, which GenAI gets wrong with a draft.
        recipe = recipe_here(export, device, properties, drafting=None, max_prompt=max_prompt)
        replies, name = reply_format(export), export.manifest["source"]["name"]
        for remark in recipe.remarks:
            echo(remark, err=True)
        if export.generates and not replies.has_calls:
            echo("This model's template shows no way to call tools, so any call arrives as text.", err=True)
        generator = Generator(recipe, replies, batches=True)
        with late.listening.serving(listener, generator, name, api_key) as server:
            with ProgressDisplay() as display:
                wait_for(generator.loaded, lambda: display(Progress(recipe.stage)))
            limit = f"for prompts of up to {recipe.longest_prompt:,} tokens"
            echo(f"Serving {name} on the {recipe.device} at {late.listening.url_of(listener)}/v1, {limit}.")
            with suppress(KeyboardInterrupt):
                while server.is_alive():
                    server.join(0.1)  # On Windows, Ctrl-C does not end a long wait.
