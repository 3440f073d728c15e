"""The rules and helper macros of equivalents.jinja."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from jinja2 import nodes

from gguf2ir.tokenizer.chat.engines import JINJA


@cache
def _macros() -> dict[str, list[nodes.Macro]]:
    by_name = defaultdict(list)
    for macro in JINJA.parse(Path(__file__).with_suffix(".jinja").read_text("utf-8")).find_all(nodes.Macro):
        by_name[macro.name].append(macro)
    return dict(by_name)


def equivalent(rule: str, args: Sequence[nodes.Expr], kwargs: Sequence[nodes.Keyword] = ()) -> nodes.Expr | None:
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
