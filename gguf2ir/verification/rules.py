"""What each device is known to need of an IR, from its plugin's source and documentation. No device is needed."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import openvino as ov

from gguf2ir.graph.passes.f16_range import F16_MAX
from gguf2ir.results import BrokenRule
from gguf2ir.runtime.export import Export
from gguf2ir.system.arguments import kind_of

_INTEGER_CODES = ("i4", "u4", "i8", "u8")
_STATE_ID = re.compile(
    r"past_key_values\.(\d+\.(?:key|value))present\.\1|cache_params\.past\.(\w+\.\d+)cache_params\.present\.\2"
)
_ELEMENTWISE = ("Add", "Subtract", "Multiply", "Divide")
_HEAD_ENDINGS = ((), ("Add",), ("Transpose",), ("Multiply", "Tanh", "Divide"))  # from the logits back to the MatMul
_NOT_FOR_NPU = "GenAI cannot run this model on the NPU; use the CPU or GPU."


@dataclass(frozen=True)
class _Matrix:
    name: str
    element: str
    group: int
    is_grouped: bool  # or else the group is the whole row
    zero_point: str | None  # its element type


def _matrices(model: ov.Model) -> Iterator[_Matrix]:
    """Compressed weights: Constant → Convert → [Subtract] → Multiply."""
    for node in model.get_ordered_ops():
        if node.get_type_name() != "Multiply":
            continue
        source, zero_point = _source(node), None
        if source.get_type_name() == "Subtract":
            shift = _source(source, 1)
            zero_point, source = _element(_source(shift) if shift.get_input_size() else shift), _source(source)
        if source.get_type_name() == "Convert" and (codes := _source(source)).get_type_name() == "Constant":
            shape = list(codes.get_output_shape(0))
            if len(shape) > 1 and codes.get_output_element_type(0).bitwidth <= 8:
                is_grouped = any(x.get_node().get_type_name() == "Reshape" for x in node.output(0).get_target_inputs())
                yield _Matrix(codes.get_friendly_name(), _element(codes), shape[-1], is_grouped, zero_point)


def _source(node: ov.Node, place: int = 0) -> ov.Node:
    return node.input_value(place).get_node()


def _element(node: ov.Node) -> str:
    return node.get_output_element_type(0).get_type_name()


def _unusual_codes(model: ov.Model) -> list[str]:
    return [each.name for each in _matrices(model) if each.element not in _INTEGER_CODES]


def _float_zero_points(model: ov.Model) -> list[str]:
    return [each.name for each in _matrices(model) if each.zero_point not in (None, *_INTEGER_CODES)]


def _asymmetric(model: ov.Model) -> list[str]:
    return [each.name for each in _matrices(model) if each.zero_point in _INTEGER_CODES]


def _short_groups(model: ov.Model) -> list[str]:
    return [each.name for each in _matrices(model) if each.element in ("i4", "u4") and each.group % 64]


def _grouped_int8(model: ov.Model) -> list[str]:
    return [each.name for each in _matrices(model) if each.element in ("i8", "u8") and each.is_grouped]


def _mixed_ranks(model: ov.Model) -> list[str]:
    activations, names = set(), []
    for node in model.get_ordered_ops():
        sources = [port.get_node().get_name() in activations for port in node.input_values()]
        if node.get_type_name() == "Parameter" or (any(sources) and node.get_type_name() != "ShapeOf"):
            activations.add(node.get_name())
        if node.get_type_name() in _ELEMENTWISE and all(sources) and node.get_output_element_type(0).is_real():
            names += [node.get_friendly_name()] * (
                node.get_input_partial_shape(0).rank != node.get_input_partial_shape(1).rank
            )
    return names


def _odd_state_names(model: ov.Model) -> list[str]:
    ids = (variable.get_info().variable_id for variable in model.get_variables())
    return [name for name in ids if not _STATE_ID.fullmatch(name)]


def _unshaped_states(model: ov.Model) -> list[str]:
    reads = (node for node in model.get_ordered_ops() if node.get_type_name() == "ReadValue")
    return [node.get_variable_id() for node in reads if not node.get_input_size()]


def _unknown_ports(model: ov.Model) -> list[str]:
    inputs = {"input_ids", "attention_mask"} | ({"position_ids", "beam_idx"} if model.get_variables() else set())
    if any("inputs_embeds" in port.names for port in model.inputs):
        inputs |= {"inputs_embeds", "token_type_ids", "per_layer_inputs", "visual_pos_masks", "deepstack_visual_embeds"}
    unknown = [port for port in model.inputs if not port.names & inputs]
    unknown += [port for port in model.outputs[:1] if not port.names & {"logits", "last_hidden_state"}]
    return [min(port.names, default=port.get_node().get_friendly_name()) for port in unknown]


def _hidden_head(model: ov.Model) -> list[str]:
    node, ending = _source(model.results[0]), list[str]()
    while node.get_type_name() != "MatMul" and node.get_input_size():
        node, ending = _source(node), [*ending, node.get_type_name()]
    return ending[:1] if model.get_variables() and tuple(ending) not in _HEAD_ENDINGS else []


_ALL = ("CPU", "GPU", "NPU")
# name, devices, whether it is fatal, what breaks it, and the message
_RULES: tuple[tuple[str, tuple[str, ...], bool, Callable[[ov.Model], list[str]], str], ...] = (
    ("ports", _ALL, True, _unknown_ports, "GenAI does not know the input or output {}"),
    # By its shape, GenAI tells a KV cache from a recurrent state.
    ("state shapes", _ALL, True, _unshaped_states, "GenAI needs an initializer, which the state {} lacks"),
    ("head", _ALL, False, _hidden_head, "The logits come from a {}, so GenAI computes them for the whole prompt"),
    ("state names", ("NPU",), True, _odd_state_names, "The NPU pipeline does not know the state {}"),
    ("layouts", ("NPU",), True, _short_groups, "The NPU needs 4-bit groups of a multiple of 64, unlike those of {}"),
    ("layouts", ("NPU",), False, _grouped_int8, "The NPU is fastest with one scale a row for 8 bits, unlike {}"),
    ("layouts", ("GPU", "NPU"), False, _unusual_codes, "The {device} may expand the weight type of {}"),
    # The GPU plugin fails on some f16 zero points, and the NPU has no pattern for them.
    ("zero points", ("GPU", "NPU"), True, _float_zero_points, "The {device} needs integer zero points, unlike {}"),
    ("zero points", ("NPU",), False, _asymmetric, "The NPU is fastest without zero points, which {} has"),
    ("operand ranks", ("GPU",), True, _mixed_ranks, "The GPU may miscompute operands of unequal rank, as in {}"),
)


def check_model(export: Export, device: str) -> list[BrokenRule]:
    """This runs in the worker."""
    model, kind = ov.Core().read_model(export.model_path), kind_of(device)
    advice = "" if kind_of(export.device) == kind else f"; export with --device {kind}"
    broken = []
    for name, devices, is_fatal, find, message in _RULES:
        if kind in devices and (culprits := find(model)):
            others = f" and {len(culprits) - 1} more" * (len(culprits) > 1)
            cause = message.format(culprits[0] + others, device=kind)
            broken.append(BrokenRule(rule=name, message=f"{cause}{advice}.", is_fatal=is_fatal))
    if kind == "NPU" and (export.task == "rerank" or (export.generates and "npu" not in export.backends)):
        broken.append(BrokenRule(rule="backend", message=_NOT_FOR_NPU, is_fatal=True))
    return broken


def overflows(peaks: Mapping[str, float], device: str) -> list[BrokenRule]:
    """GPUs and NPUs compute in f16. Other text may give larger activations, hence the warning at half its range."""
    place = max(peaks, key=peaks.__getitem__, default=None)
    if device == "CPU" or place is None or peaks[place] < F16_MAX / 2:
        return []
    is_beyond = peaks[place] > F16_MAX
    message = (
        f"Activations reach {peaks[place]:,.0f} in {place}, {'beyond' if is_beyond else 'near'} the range of f16, "
        f"in which the {device} computes."
    )
    return [BrokenRule(rule="f16 range", message=message, is_fatal=is_beyond)]
