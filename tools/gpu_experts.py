"""Why a GPU without XMX runs every expert: the spellings that skip some go wrong once a request's shape repeats.

bash tests/devices/gpu-run python -m tools.gpu_experts
"""

from collections.abc import Callable

import click
import numpy as np
import openvino as ov
import openvino.opset13 as opset

from gguf2ir.lower.rules.experts import sorted_by_expert
from gguf2ir.lower.tensors import Value, cut, floats, ints, output_of, reshape, unsqueeze

_EXPERTS, _CHOSEN, _WIDTH = 8, 2, 256
_TOKENS = (5, 1, 1, 1, 3, 3, 3)  # of each request
_MATRICES = np.random.default_rng(0).normal(size=(_EXPERTS, _WIDTH, _WIDTH)).astype(np.float32) / 16


def every_expert(x: Value, weights: Value) -> Value:
    return _sum([opset.multiply(_expert(x, each), cut(weights, 2, each, each + 1)) for each in range(_EXPERTS)])


def behind_ifs(x: Value, weights: Value) -> Value:
    """An expert runs if any token chose it."""
    outputs = []
    for each in range(_EXPERTS):
        weight = cut(weights, 2, each, each + 1)
        run, skip = ([_input(_WIDTH), _input(1)] for _ in range(2))
        results = opset.result(opset.multiply(_expert(run[0], each), run[1])), opset.result(opset.multiply(*skip))
        branch = opset.if_op(output_of(opset.greater(opset.reduce_max(weight, ints([0, 1, 2])), floats(0))))
        branch.set_then_body(ov.Model([results[0]], run))
        branch.set_else_body(ov.Model([results[1]], skip))
        for value, *parameters in zip((x, weight), run, skip, strict=True):
            branch.set_input(output_of(value), *parameters)
        outputs.append(branch.set_output(*results))
    return _sum(outputs)


def split_by_expert(x: Value, weights: Value) -> Value:
    """Each expert gets the tokens that chose it, which may be none."""
    top = opset.topk(weights, ints(_CHOSEN), 2, "max", "value", "i32")
    order, places, ends = sorted_by_expert(reshape(top.output(1), (-1,)), _EXPERTS)
    counts = opset.subtract(ends, opset.concat([np.zeros(1, np.int32), cut(ends, 0, 0, -1)], 0))
    groups = opset.variadic_split(opset.gather(x, opset.divide(order, np.int32(_CHOSEN)), ints(1)), ints(1), counts)
    outputs = opset.concat([_expert(group, each) for each, group in enumerate(groups.outputs())], 1)
    by_token = reshape(opset.gather(outputs, places, ints(1)), (1, -1, _CHOSEN, _WIDTH))
    return opset.reduce_sum(opset.multiply(by_token, unsqueeze(top.output(0), 3)), ints([2]))


def errors(spelling: Callable[[Value, Value], Value], device: str) -> list[float]:
    """The normalized squared error of each request."""
    inputs, random, found = [_input(_WIDTH), _input(_EXPERTS)], np.random.default_rng(1), []
    request = ov.Core().compile_model(ov.Model([output_of(spelling(*inputs))], inputs), device).create_infer_request()
    for tokens in _TOKENS:
        x = random.normal(size=(1, tokens, _WIDTH)).astype(np.float32)
        weights = (random.random((1, tokens, _EXPERTS)).argsort() < _CHOSEN).astype(np.float32)
        expected = np.einsum("bti,eoi,bte->bto", x, _MATRICES, weights)
        found.append(float(np.square(request.infer([x, weights])[0] - expected).sum() / np.square(expected).sum()))
    return found


def _input(width: int) -> ov.op.Parameter:
    return opset.parameter([-1, -1, width], np.float32)


def _expert(x: Value, number: int) -> Value:
    return opset.matmul(x, _MATRICES[number], False, True)


def _sum(values: list[Value]) -> Value:
    return values[0] if len(values) == 1 else opset.add(_sum(values[:-1]), values[-1])


@click.command()
def main() -> None:
    click.echo(f"The error of requests of {', '.join(map(str, _TOKENS))} tokens")
    for spelling in (every_expert, behind_ifs, split_by_expert):
        for device in ("CPU", "GPU"):
            click.echo(f"{spelling.__name__:16}{device} " + " ".join(f"{x:.0e}" for x in errors(spelling, device)))


if __name__ == "__main__":
    main()
