"""The smallest graph that shows why some models read a prompt in short chunks on the NPU: its compiler unrolls a Loop.

python -m tools.npu_loop
"""

import click
import numpy as np
import openvino as ov
import openvino.opset13 as opset

from gguf2ir.lower.rules.recurrent import scan
from gguf2ir.lower.tensors import Value
from tools.npu_compiler import seconds_to_compile, why_absent

_TOKENS = (32, 128, 256)


def recurrence(tokens: int) -> ov.Model:
    """state = state · decay + x, with a decay for each number of the state, as in Mamba 1 and Kimi's delta net."""

    def step(state: Value, decay: Value, x: Value) -> tuple[Value, Value]:
        state = opset.add(opset.multiply(state, decay), x)
        return state, opset.reduce_sum(state, [3], keep_dims=True)

    state, decay, x = (opset.parameter([1, length, 256, 16], np.float32) for length in (1, tokens, tokens))
    return ov.Model(list(scan(step, state, (decay, x), axis=1)), [state, decay, x])


@click.command()
def main() -> None:
    if reason := why_absent():
        raise click.ClickException(reason)
    for tokens in _TOKENS:
        click.echo(f"{tokens} tokens: {seconds_to_compile(recurrence(tokens)):.1f} s to compile")


if __name__ == "__main__":
    main()
