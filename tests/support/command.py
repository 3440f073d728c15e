"""Run the `gguf2ir` command in this process. An exception that would print a traceback fails the test."""

import os

from click.testing import CliRunner

from gguf2ir.cli import main


def succeed(*arguments, typed=None):
    result = invoke(arguments, typed)
    assert result.exit_code == 0, result.stderr
    return result


def refuse(*arguments, typed=None):
    """The sentence that the command fails with."""
    result = invoke(arguments, typed)
    assert result.exit_code == 1, result.output
    sentence = result.stderr.splitlines()[-1]
    assert sentence.startswith("Error: ")
    return sentence


def invoke(arguments, typed):
    return CliRunner().invoke(main, list(map(os.fspath, arguments)), input=typed, catch_exceptions=False)
