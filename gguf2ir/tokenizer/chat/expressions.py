"""Expressions rewritten, by the rules in equivalents.jinja, so that minja gives them the value that Jinja2 does."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, reduce
from pathlib import Path
from string import Formatter

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from gguf2ir.tokenizer.chat.engines import JINJA
from gguf2ir.tokenizer.chat.scopes import MINJA_FILTERS, bound_names

_MINJA_TESTS = "none boolean integer float number string mapping iterable sequence defined true false"
_MINJA_HAS = {
    "filter": MINJA_FILTERS - {"select", "reject", "selectattr", "rejectattr"},
    "test": frozenset(_MINJA_TESTS.split()),
    "method": frozenset(("capitalize", "startswith", "endswith")),
}
_SYNONYMS = {"d": "default", "count": "length", "equalto": "eq", "greaterthan": "gt", "lessthan": "lt"}


class ExpressionRewriter(NodeTransformer):
    """`minja_rejects` says whether minja would raise an error on something that was rewritten."""

    def __init__(self, tree: nodes.Template) -> None:
        self.minja_rejects = False
        self._data_names = _data_names(tree)
        self._conditions = {id(part) for part in _conditions(tree)}

    def visit(self, node: nodes.Node, *args: object, **kwargs: object) -> nodes.Node:
        self.generic_visit(node)
        rewritten = self._rewritten(node) or node
        if id(node) in self._conditions and isinstance(rewritten, nodes.Expr) and _may_be_mapping(rewritten):
            return _operator("truth", rewritten)
        return rewritten

    def _rewritten(self, node: nodes.Node) -> nodes.Node | None:
        match node:
            case nodes.Output():
                return nodes.Output([self._text(x) if _is_data(x, self._data_names) else x for x in node.nodes])
            case nodes.Concat():
                return nodes.Concat(list(map(self._text, node.nodes)))
            case nodes.And() | nodes.Or() if id(node) not in self._conditions:
                return _operator(node.operator, node.left, node.right)
            case nodes.Div():
                return _operator("divide", node.left, node.right)
            case nodes.Mod(left=nodes.Const(value=str(form))):
                return self._formatted(_percent_fields(form), _spread(node.right), [])
            case nodes.Mod() | nodes.FloorDiv() if not _is_count(node.left):
                return _operator("modulo" if isinstance(node, nodes.Mod) else "floor_divide", node.left, node.right)
            case nodes.Pow():
                return _operator("power", node.left, node.right)
            case nodes.Compare(ops=[operand]):
                return _comparison(node.expr, operand)
            case nodes.Compare():
                lefts = [node.expr, *(operand.expr for operand in node.ops)]
                return reduce(nodes.And, map(_comparison, lefts, node.ops))
            case nodes.Getitem():
                return _subscript(node)
            case nodes.Test():
                return self._test(node)
            case nodes.Filter(node=nodes.Expr() as value):
                return self._filter(node, value)
            case nodes.Call():
                return self._call(node)
        return None

    def _test(self, node: nodes.Test) -> nodes.Expr | None:
        if node.name == "undefined":
            self.minja_rejects = True
            return nodes.Not(_definition_test("defined", node.node))
        if node.name in ("defined", "none", "iterable"):
            return _definition_test(node.name, node.node)
        return self._by_rule("test", _SYNONYMS.get(node.name, node.name), node.node, node)

    def _filter(self, node: nodes.Filter, value: nodes.Expr) -> nodes.Expr | None:
        match node.name, value:
            case "format", nodes.Const(value=str(form)):
                return self._formatted(_percent_fields(form), node.args, [])
            case "string" | "safe", _:
                return self._text(value)
            case "trim" | "lower" | "upper" | "title" | "capitalize" | "replace", _:
                value = self._text(value)
        return self._by_rule("filter", _SYNONYMS.get(node.name, node.name), value, node)

    def _call(self, node: nodes.Call) -> nodes.Expr | None:
        match node.node:
            case nodes.Getattr(node=nodes.Const(value=str(form)), attr="format"):
                return self._formatted(_brace_fields(form), node.args, node.kwargs)
            case nodes.Getattr(attr="startswith" | "endswith") if all(isinstance(x, nodes.Const) for x in node.args):
                return None
            case nodes.Getattr(node=owner, attr=name):
                return self._by_rule("method", name, owner, node)
            case nodes.Name(name="dict") if not node.args:
                return nodes.Dict([nodes.Pair(nodes.Const(x.key), x.value) for x in node.kwargs])
        return None

    def _by_rule(
        self, kind: str, name: str, subject: nodes.Expr, use: nodes.Call | nodes.Filter | nodes.Test
    ) -> nodes.Expr | None:
        if use.dyn_args or use.dyn_kwargs:
            return None
        rewritten = _equivalent(f"{kind}_{name}", [subject, *use.args], use.kwargs)  # type: ignore[arg-type]
        self.minja_rejects |= rewritten is not None and name not in _MINJA_HAS[kind]
        return rewritten

    def _formatted(
        self, fields: Iterator[tuple[str, str | None]], args: list[nodes.Expr], kwargs: list[nodes.Keyword]
    ) -> nodes.Expr | None:
        """A format string as a concatenation, if each field just names a value."""
        values = {str(at): value for at, value in enumerate(args)} | {x.key: x.value for x in kwargs}
        unnamed = map(str, range(len(args)))
        parts: list[nodes.Expr] = []
        for text, field in fields:
            parts.append(nodes.Const(text))
            if field is not None:
                if (value := values.get(field or next(unnamed, ""))) is None:
                    return None
                parts.append(self._text(value))
        self.minja_rejects = True
        return nodes.Concat(parts) if parts else None

    def _text(self, node: nodes.Expr) -> nodes.Expr:
        """Python's str() of it, and no text where it is undefined."""
        if isinstance(node, nodes.Concat) or (isinstance(node, nodes.Const) and isinstance(node.value, str)):
            return node
        if isinstance(node, nodes.Call) and node.node == nodes.Name("_text", "load"):
            return node
        if isinstance(node, nodes.Name) and node.name not in self._data_names:
            node = nodes.Filter(node, "default", [nodes.Const("")], [], None, None)
        elif _member(node):
            node = nodes.CondExpr(_definition_test("defined", node), node, nodes.Const(""))
        return _operator("text", node)


def _operator(name: str, *operands: nodes.Expr) -> nodes.Expr:
    rewritten = _equivalent(f"operator_{name}", operands)
    assert rewritten is not None
    return rewritten


def _definition_test(name: str, value: nodes.Expr) -> nodes.Expr:
    if owner_and_key := _member(value):
        return _operator(f"member_{name}", value, *owner_and_key)
    return nodes.Test(value, name, [], [], None, None)


def _comparison(left: nodes.Expr, operand: nodes.Operand) -> nodes.Expr:
    """minja compares rightly with a constant, and finds a true constant in a list."""
    right = operand.expr
    if operand.op in ("eq", "ne"):
        is_right = isinstance(right, nodes.Const) or _is_count(left) or _is_count(right)
    elif operand.op in ("in", "notin"):
        is_right = any(all(isinstance(x, nodes.Const) and x.value for x in side) for side in ([left], _entries(right)))
    else:
        is_right = True
    return nodes.Compare(left, [operand]) if is_right else _operator(operand.op, left, right)


def _entries(node: nodes.Expr) -> list[nodes.Expr]:
    return node.items if isinstance(node, nodes.List | nodes.Tuple) else [node]


def _is_count(node: nodes.Expr) -> bool:
    if isinstance(node, nodes.Getattr):
        return node.node == nodes.Name("loop", "load") and node.attr in ("index", "index0", "length")
    return isinstance(node, nodes.Filter) and node.name == "length"


def _subscript(node: nodes.Getitem) -> nodes.Expr | None:
    match node.node, node.arg:
        case _, nodes.Slice(start=None | nodes.Const(), stop=None, step=None):
            return None
        case _, nodes.Slice(start=start, stop=stop, step=None):
            return _operator("slice", node.node, start or nodes.Const(None), stop or nodes.Const(None))
        case (_, nodes.Slice() | nodes.Const(value=str())) | (nodes.Name(name="messages"), nodes.Const(value=0)):
            return None
        case nodes.Call(node=nodes.Getattr(attr="split")), nodes.Const(value=0) | nodes.Neg(node=nodes.Const(value=1)):
            return None
    return _operator("item", node.node, node.arg)


def _spread(node: nodes.Expr) -> list[nodes.Expr]:
    return node.items if isinstance(node, nodes.Tuple) else [node]


def _percent_fields(form: str) -> Iterator[tuple[str, str | None]]:
    """Each text, and the field after it: an empty name for the next value, or None."""
    for text, code in re.findall(r"([^%]*)(%.?|\Z)", form):
        yield (text + code[1:], None) if code in ("", "%%") else (text, "" if code in ("%s", "%d") else code)


def _brace_fields(form: str) -> Iterator[tuple[str, str | None]]:
    for text, name, layout, conversion in Formatter().parse(form):
        yield text, f"{name}:{layout}" if layout or conversion else name


def _conditions(tree: nodes.Template) -> Iterator[nodes.Node]:
    """The expressions of which only the truth is used."""
    unread = [node.node for node in tree.find_all(nodes.Not)]
    unread += [node.test for node in tree.find_all((nodes.If, nodes.CondExpr, nodes.For)) if node.test]  # type: ignore[attr-defined]
    while unread:
        yield (node := unread.pop())
        if isinstance(node, nodes.And | nodes.Or):
            unread += [node.left, node.right]


def _data_names(tree: nodes.Template) -> set[str]:
    """The names that hold the entries of a list or mapping, such as a call's arguments.

    Where minja finds null in one of these, Jinja2 has none and prints it. In any other, the value is likely undefined.
    """
    parameters = {macro.name: [name.name for name in macro.args] for macro in tree.find_all(nodes.Macro)}
    flows = [(x.target.name, x.node) for x in tree.find_all(nodes.Assign) if isinstance(x.target, nodes.Name)]
    for call in tree.find_all(nodes.Call):
        if isinstance(call.node, nodes.Name):
            flows += zip(parameters.get(call.node.name, ()), call.args, strict=False)
    names = {name for loop in tree.find_all(nodes.For) for name in bound_names(loop.target)}
    while reached := {name for name, value in flows if _is_data(value, names)} - names:
        names |= reached
    return names


def _is_data(node: nodes.Node, names: set[str]) -> bool:
    if (found := _member(node)) and found[1] == nodes.Const("default"):  # Often null in a tool's schema.
        return True
    if isinstance(node, nodes.Call):
        return isinstance(node.node, nodes.Getattr) and node.node.attr == "get"
    if isinstance(node, nodes.Getitem):
        node = node.arg
    return isinstance(node, nodes.Name) and node.name in names


def _may_be_mapping(node: nodes.Expr) -> bool:
    match node:
        case nodes.Name(name="add_generation_prompt" | "tools") | nodes.Getattr(node=nodes.Name(name="loop")):
            return False
        case nodes.Call(node=nodes.Getattr(attr="get")) | nodes.Filter(name="default"):
            return True
    return isinstance(node, nodes.Name | nodes.Getattr | nodes.Getitem)


def _member(node: nodes.Node) -> tuple[nodes.Expr, nodes.Expr] | None:
    """The owner and the key, if `node` looks up a name."""
    match node:
        case nodes.Getattr(node=nodes.Name(name="loop")):
            return None
        case nodes.Getattr():
            return node.node, nodes.Const(node.attr)
        case nodes.Getitem(arg=nodes.Const(value=str())):
            return node.node, node.arg
    return None


@cache
def _macros() -> dict[str, list[nodes.Macro]]:
    by_name = defaultdict(list)
    for macro in JINJA.parse(Path(__file__).with_name("equivalents.jinja").read_text("utf-8")).find_all(nodes.Macro):
        by_name[macro.name].append(macro)
    return dict(by_name)


def _equivalent(rule: str, args: Sequence[nodes.Expr], kwargs: Sequence[nodes.Keyword] = ()) -> nodes.Expr | None:
    """The expression of the first rule of this name that takes these arguments."""
    for macro in _macros().get(rule, ()):
        names = [parameter.name for parameter in macro.args]
        values = dict(zip(reversed(names), reversed(macro.defaults), strict=False))
        values |= dict(zip(names, args, strict=False)) | {keyword.key: keyword.value for keyword in kwargs}
        if len(args) <= len(names) and values.keys() == set(names):
            return _filled_in(next(macro.body[0].iter_child_nodes()), values)
    return None


def helpers_for(body: Sequence[nodes.Node]) -> list[nodes.Node]:
    """The definitions that must go before `body`."""
    used: dict[str, nodes.Node] = {}
    unread = list(body)
    while unread:
        for name in (node.name for node in unread.pop().find_all(nodes.Name)):
            if name.startswith("_") and name in _macros() and name not in used:
                unread.append(used.setdefault(name, _macros()[name][0]))
    return [*JINJA.parse("{% set _result = namespace(value=none) %}").body, *used.values()] if used else []


def _filled_in(node: nodes.Node, values: dict[str, nodes.Expr]) -> nodes.Expr:
    def copied(field: object) -> object:
        if isinstance(field, nodes.Name) and field.name in values:
            return values[field.name]
        if isinstance(field, nodes.Node):
            return type(field)(*(copied(value) for _, value in field.iter_fields()))
        return list(map(copied, field)) if isinstance(field, list) else field

    expression = copied(node)
    assert isinstance(expression, nodes.Expr)
    return expression
