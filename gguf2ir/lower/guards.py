"""Makes a model raise an error for each use in which its answer would be wrong."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import openvino as ov
import openvino.opset13 as opset

from gguf2ir.graph import ops
from gguf2ir.graph.nodes import Graph, Limit
from gguf2ir.lower.backends import NPU_SIZE_STEP, needs_recent_paged_attention, survives_errors_on_gpu
from gguf2ir.lower.context import Context
from gguf2ir.lower.inputs import Inputs
from gguf2ir.lower.refusals import refused_before_2026_3, refused_if, refused_if_paged
from gguf2ir.lower.spoiled_caches import has_cut_image, has_repeated_token
from gguf2ir.lower.tensors import Value, ints, output_of, size_along, unsqueeze

_CUT_IMAGE = (
    "This model must read an image in one step, and the scheduler cut the prompt at one. "
    "Load it again with dynamic_split_fuse set to false, and max_num_batched_tokens for the longest prompt."
)
_CHUNKED_PREFILL = (
    "This model must read a prompt in one step, and the NPU would read it in chunks. "
    "Set NPUW_LLM_PREFILL_HINT to STATIC."
)
_REPEATED_TOKEN = (
    "The prefix cache gave the recurrent layers of this model one token twice. "
    "Load it again with scheduler_config=SchedulerConfig(), or with enable_prefix_caching set to false."
)
_OLD_RELEASE = "This export has recurrent layers, for which the NPU needs OpenVINO 2026.3 or later."


def add_guards(graph: Graph, context: Context) -> None:
    """They follow the last layer, and come before the head, with which GenAI expects the model to end."""
    _keep_positions_in_tables(context)
    _bar_old_npu_pipelines(context)
    head = context.names.head
    last = head.inputs[0] if head else graph.output
    gpu_input = context.inputs.positions if context.store.profile.device == "GPU" else None
    if graph.limit and gpu_input is not None:
        _bound_inputs(graph.limit, context.inputs)
    for excess, message in _wrong_uses(graph, context):
        guard = partial(refused_if, excess, message, gpu_input=gpu_input)
        context.values[last] = _insert(context.values[last], guard)
    # An export for the NPU has a padding gate already, and without attention OpenVINO names the cause itself.
    if context.states["key"] and not context.for_npu_pipeline:
        context.values[last] = _insert(context.values[last], partial(_kept_from_paged_attention, context))


def _kept_from_paged_attention(context: Context, value: Value) -> Value:
    """Where that would be wrong it fails to load, and GenAI falls back to the stateful backend."""
    if not (support := context.backends["pa"]).supported:
        message = f"This export does not run on PagedAttention, which schedulers and drafts need: {support.note}."
        return refused_if_paged(context.inputs.new_tokens, message, value)
    if needs_recent_paged_attention(context.nodes):  # Older releases do not remove a gate, and then miss the mask.
        return opset.multiply(value, context.inputs.open_gate)
    return value


def _wrong_uses(graph: Graph, context: Context) -> Iterator[tuple[Value, str]]:
    if graph.limit and _can_stop_in_graph(context):
        yield _past_limit(graph.limit, context), _describe(graph.limit, context)
    if not context.backends:
        return
    if context.backends["npu"].needs_whole_images:
        yield _is_static_chunk(context), _CHUNKED_PREFILL
    if context.backends["pa"].needs_whole_images:
        yield has_cut_image(context), _CUT_IMAGE
    if context.backends["pa"].needs_prefix_cache_off:
        yield has_repeated_token(context), _REPEATED_TOKEN


def _bound_inputs(limit: Limit, inputs: Inputs) -> None:
    """After a node has failed, the GPU plugin may build masks with stale sizes. It checks its inputs before it starts.

    It copies each input as soon as it has checked it, and a copy that is still queued can spoil the next request.
    So it must meet a bounded one first: the last on Linux. A cache of a graph that stays exact is better left alone.
    """
    if inputs.stateful and limit.is_exact_beyond:
        return
    for parameter in (inputs.new_tokens, inputs.attention_mask):
        batch, _, *rest = parameter.get_partial_shape()
        parameter.set_partial_shape(ov.PartialShape([batch, ov.Dimension(0, limit.tokens), *rest]))
    inputs.parameters.sort(key=lambda parameter: parameter is inputs.attention_mask)


def _can_stop_in_graph(context: Context) -> bool:
    """If not, its inputs' bounds stop the stateful backend, and PagedAttention runs only a graph that stays exact."""
    if context.store.profile.device != "GPU":
        return True
    return context.suits_paged_attention and survives_errors_on_gpu(context.nodes)


def _describe(limit: Limit, context: Context) -> str:
    what = "tokens of prompt and answer" if context.inputs.stateful else "tokens"
    message = f"This export is limited to {limit.tokens} {what}, as {limit.reason}."
    if context.for_npu_pipeline and not limit.is_exact_beyond:
        return f"{message} On the NPU, that limits the sum of MAX_PROMPT_LEN and MIN_RESPONSE_LEN."
    if not context.inputs.stateful and context.store.profile.device == "NPU":
        return f"{message} On the NPU, pass MAX_PROMPT_LEN={limit.tokens // NPU_SIZE_STEP * NPU_SIZE_STEP} or less."
    return message


def _past_limit(limit: Limit, context: Context) -> Value:
    """It follows from shapes, so the NPU pipeline, which cannot raise as it runs, refuses too long a cache as it loads.

    That would be too strict where the graph stays exact. So the pipeline's sizes are spared, and on other devices
    the error comes a token later.
    """
    length = _length(context)
    excess = opset.subtract(length, ints([limit.tokens]))
    if context.store.profile.device == "GPU":  # The stateful backend would not survive the error.
        return opset.minimum(excess, context.inputs.one_if_paged)
    spares_npu = context.for_npu_pipeline and limit.is_exact_beyond
    return opset.minimum(excess, _beyond_size_step(length)) if spares_npu else excess


def _length(context: Context) -> Value:
    """[1]: past and new tokens. PagedAttention makes it those of the longest sequence."""
    new = size_along(context.inputs.new_tokens, 1)
    if not context.inputs.stateful:
        return new
    past: Value = context.once(_length, lambda: opset.shape_of(context.first_states["key"]))
    return opset.add(unsqueeze(opset.gather(past, ints(2), ints(0)), 0), new)


def _beyond_size_step(size: Value) -> Value:
    """Zero for every size that the NPU pipeline gives to a cache, or to a chunk of its default length."""
    step = ints([NPU_SIZE_STEP])
    return opset.subtract(size, opset.multiply(opset.divide(size, step), step))


def _is_static_chunk(context: Context) -> Value:
    """Positive if whole steps of new tokens follow whole steps of past ones."""
    new, length = size_along(context.inputs.new_tokens, 1), _length(context)
    has_past = opset.minimum(opset.subtract(length, new), ints([1]))
    return opset.subtract(has_past, opset.add(_beyond_size_step(new), _beyond_size_step(length)))


def _bar_old_npu_pipelines(context: Context) -> None:
    """They take any state for keys or values. The barrier is in a state's first value, which the NPU never sees."""
    past = context.first_states.get("conv", context.first_states.get("ssm"))
    if context.for_npu_pipeline and past is not None:
        zeros = past.input_value(0).get_node().input_value(0).get_node()
        _insert(zeros.input_value(0), partial(refused_before_2026_3, _OLD_RELEASE))


def _keep_positions_in_tables(context: Context) -> None:
    """The layers run before the error comes, and a device need not check an index."""
    for node in context.nodes:
        if isinstance(node.op, ops.Lookup) and node.inputs[0].op == ops.Positions():
            rows = context.store.model.tensors[node.op.matrix.tensor].shape[0]
            _insert(
                context.values[node.inputs[0]],
                partial(opset.minimum, ov.op.Constant(np.full((1, 1), rows - 1, np.int32))),
            )


def _insert(value: Value, change: Callable[[Value], Value]) -> Value:
    """What read `value` reads the changed value instead."""
    readers = output_of(value).get_target_inputs()
    changed = change(value)
    for reader in readers:
        reader.replace_source_output(output_of(changed))
    return changed
