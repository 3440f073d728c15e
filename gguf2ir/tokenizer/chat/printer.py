"""A template's syntax tree as text that Jinja2 and minja parse alike.

All output becomes string literals and every tag strips the space before it, so no rule about white space applies.
"""

from collections.abc import Iterable, Iterator
from enum import IntEnum, auto

from jinja2 import nodes


class UnprintableError(Exception):
    """The tree has a construct that minja's grammar lacks."""


class _Binding(IntEnum):
    """How tightly an expression holds together, in the engine where it is looser."""

    CHOICE = auto()
    OR = auto()
    AND = auto()
    NOT = auto()
    COMPARISON = auto()  # And `~`, whose right side minja extends as far as it can.
    SUM = auto()
    PRODUCT = auto()
    FILTER = auto()
    CALL = auto()  # minja takes no attribute or index after a function's arguments.
    ATOM = auto()


_BINARY = {"or": _Binding.OR, "and": _Binding.AND, "+": _Binding.SUM, "-": _Binding.SUM}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "lteq": "<=", "gt": ">", "gteq": ">=", "in": "in", "notin": "not in"}
_ESCAPES = str.maketrans({"\\": r"\\", "'": r"\'", "\n": r"\n", "\r": r"\r", "\t": r"\t"})
_KEYWORDS = ("not", "is", "and", "or", "del")
# At every step minja's parser searches the rest of the text for each of these. Finding them soon makes a template load
# several times faster.
_PARSER_HINT = "{#- parser hint: null true if else or and not recursive * + ~ == a.b #}"
_LINES_PER_PARSER_HINT = 25


def print_template(body: Iterable[nodes.Node]) -> str:
    lines = enumerate(_block(body, depth=0), 1)
    return "\n".join(line if number % _LINES_PER_PARSER_HINT else f"{line}\n{_PARSER_HINT}" for number, line in lines)


def string_literal(text: str) -> str:
    return f"'{text.translate(_ESCAPES)}'"


def _block(body: Iterable[nodes.Node], depth: int = 1) -> Iterator[str]:
    return (" " * depth + line for node in body for line in _statement(node))


def _statement(node: nodes.Node) -> Iterator[str]:
    def tag(text: str) -> str:
        return "{%- " + text + " %}"

    def enclosed(opening: str, body: list[nodes.Node], otherwise: list[nodes.Node] | None = None) -> Iterator[str]:
        yield from (tag(opening), *_block(body))
        if otherwise:
            yield from (tag("else"), *_block(otherwise))
        yield tag("end" + opening.split()[0])

    match node:
        case nodes.Output():
            yield from ("{{- " + _expression(part) + " }}" for part in node.nodes)
        case nodes.If():
            yield from (tag(f"if {_expression(node.test, _Binding.OR)}"), *_block(node.body))
            for branch in node.elif_:
                yield from (tag(f"elif {_expression(branch.test, _Binding.OR)}"), *_block(branch.body))
            yield from (tag("else"), *_block(node.else_)) if node.else_ else ()
            yield tag("endif")
        case nodes.For(recursive=False):
            condition = f" if {_expression(node.test, _Binding.OR)}" if node.test else ""
            opening = f"for {_target(node.target)} in {_expression(node.iter, _Binding.SUM)}{condition}"
            yield from enclosed(opening, node.body, node.else_)
        case nodes.Assign():
            yield tag(f"set {_target(node.target)} = {_expression(node.node)}")
        case nodes.AssignBlock(filter=None):
            yield from enclosed(f"set {_target(node.target)}", node.body)
        case nodes.Macro():
            defaults = [""] * (len(node.args) - len(node.defaults)) + [f"={_expression(x)}" for x in node.defaults]
            parameters = ", ".join(name.name + default for name, default in zip(node.args, defaults, strict=True))
            yield from enclosed(f"macro {node.name}({parameters})", node.body)
        case nodes.CallBlock(args=[]):
            yield from enclosed(f"call {_expression(node.call)}", node.body)
        case nodes.Break() | nodes.Continue():
            yield tag(type(node).__name__.lower())
        case _:
            raise UnprintableError(type(node).__name__)


def _target(node: nodes.Node) -> str:
    if isinstance(node, nodes.NSRef):
        return f"{node.name}.{node.attr}"
    return _listed(node.items) if isinstance(node, nodes.Tuple) else _expression(node)


def _expression(node: nodes.Node, at_least: int = _Binding.CHOICE) -> str:
    text, binding = _bare(node)
    return text if binding >= at_least else f"({text})"


def _bare(node: nodes.Node) -> tuple[str, _Binding]:
    match node:
        case nodes.CondExpr():
            text = f"{_expression(node.expr1, _Binding.SUM)} if {_expression(node.test, _Binding.OR)}"
            return f"{text} else {_expression(node.expr2 or nodes.Const(''))}", _Binding.CHOICE
        case nodes.BinExpr(operator=operator) if operator in _BINARY:
            binding = _BINARY[operator]
            return f"{_expression(node.left, binding)} {operator} {_expression(node.right, binding + 1)}", binding
        case nodes.BinExpr():
            return f" {node.operator} ".join(
                _expression(x, _Binding.CALL) for x in (node.left, node.right)
            ), _Binding.PRODUCT
        case nodes.Not():
            return f"not {_expression(node.node, _Binding.NOT)}", _Binding.NOT
        case nodes.UnaryExpr():
            return node.operator + _expression(node.node, _Binding.CALL), _Binding.PRODUCT
        case nodes.Compare(ops=[operand]):
            sides = (_expression(side, _Binding.SUM) for side in (node.expr, operand.expr))
            return f" {_COMPARISONS[operand.op]} ".join(sides), _Binding.COMPARISON
        case nodes.Concat():
            return " ~ ".join(_expression(part, _Binding.PRODUCT) for part in node.nodes), _Binding.COMPARISON
        case nodes.Test():
            return f"{_expression(node.node, _Binding.FILTER)} is {_applied(node)}", _Binding.COMPARISON
        case nodes.Filter(node=nodes.Node() as value):
            return f"{_expression(value, _Binding.FILTER)}|{_applied(node)}", _Binding.FILTER
        case nodes.Call():
            binding = _Binding.ATOM if isinstance(node.node, nodes.Getattr) else _Binding.CALL
            return f"{_expression(node.node, _Binding.ATOM)}({_arguments(node)})", binding
    return _atom(node), _Binding.ATOM


def _atom(node: nodes.Node) -> str:
    match node:
        case nodes.Name():
            return node.name
        case nodes.Const(value=str(text)) | nodes.TemplateData(data=text):
            return string_literal(text)
        case nodes.Const():
            return repr(node.value)
        case nodes.List() | nodes.Tuple():
            return f"[{_listed(node.items)}]"
        case nodes.Dict():
            return "{" + ", ".join(f"{_expression(x.key)}: {_expression(x.value)}" for x in node.items) + "}"
        case nodes.Getattr():
            return _expression(node.node, _Binding.ATOM) + (
                f"['{node.attr}']" if node.attr in _KEYWORDS else f".{node.attr}"
            )
        case nodes.Getitem():
            return f"{_expression(node.node, _Binding.ATOM)}[{_expression(node.arg)}]"
        case nodes.Slice():
            bounds = (node.start, node.stop, node.step) if node.step else (node.start, node.stop)
            return ":".join(_expression(bound) if bound else "" for bound in bounds)
    raise UnprintableError(type(node).__name__)


def _applied(node: nodes.Filter | nodes.Test) -> str:
    return f"{node.name}({arguments})" if (arguments := _arguments(node)) else node.name


def _arguments(node: nodes.Call | nodes.Filter | nodes.Test) -> str:
    named = [f"{keyword.key}={_expression(keyword.value)}" for keyword in node.kwargs]
    spread = [
        stars + _expression(x, _Binding.ATOM) for stars, x in (("*", node.dyn_args), ("**", node.dyn_kwargs)) if x
    ]
    return ", ".join((*map(_expression, node.args), *named, *spread))


def _listed(items: Iterable[nodes.Node]) -> str:
    return ", ".join(map(_expression, items))
