"""What a template's syntax tells about how its expressions are used, and what they may hold."""

from collections.abc import Iterator

from jinja2 import nodes

from gguf2ir.tokenizer.chat.scopes import bound_names


def conditions(tree: nodes.Template) -> Iterator[nodes.Node]:
    """The expressions of which only the truth is used."""
    unread = [node.node for node in tree.find_all(nodes.Not)]
    unread += [node.test for node in tree.find_all((nodes.If, nodes.CondExpr, nodes.For)) if node.test]  # type: ignore[attr-defined]
    while unread:
        yield (node := unread.pop())
        if isinstance(node, nodes.And | nodes.Or):
            unread += [node.left, node.right]


def data_names(tree: nodes.Template) -> set[str]:
    """The names that hold the entries of a list or mapping, such as a call's arguments.

    Where minja finds null in one of these, Jinja2 has none and prints it. In any other, the value is likely undefined.
    """
    parameters = {macro.name: [name.name for name in macro.args] for macro in tree.find_all(nodes.Macro)}
    flows = [(x.target.name, x.node) for x in tree.find_all(nodes.Assign) if isinstance(x.target, nodes.Name)]
    for call in tree.find_all(nodes.Call):
        if isinstance(call.node, nodes.Name):
            flows += zip(parameters.get(call.node.name, ()), call.args, strict=False)
    names = {name for loop in tree.find_all(nodes.For) for name in bound_names(loop.target)}
    while reached := {name for name, value in flows if is_data(value, names)} - names:
        names |= reached
    return names


def is_data(node: nodes.Node, names: set[str]) -> bool:
    if (found := member(node)) and found[1] == nodes.Const("default"):  # Often null in a tool's schema.
        return True
    if isinstance(node, nodes.Call):
        return isinstance(node.node, nodes.Getattr) and node.node.attr == "get"
    if isinstance(node, nodes.Getitem):
        node = node.arg
    return isinstance(node, nodes.Name) and node.name in names


def may_be_mapping(node: nodes.Expr) -> bool:
    match node:
        case nodes.Name(name="add_generation_prompt" | "tools") | nodes.Getattr(node=nodes.Name(name="loop")):
            return False
        case nodes.Call(node=nodes.Getattr(attr="get")) | nodes.Filter(name="default"):
            return True
    return isinstance(node, nodes.Name | nodes.Getattr | nodes.Getitem)


def member(node: nodes.Node) -> tuple[nodes.Expr, nodes.Expr] | None:
    """The owner and the key, if `node` looks up a name."""
    match node:
        case nodes.Getattr(node=nodes.Name(name="loop")):
            return None
        case nodes.Getattr():
            return node.node, nodes.Const(node.attr)
        case nodes.Getitem(arg=nodes.Const(value=str())):
            return node.node, node.arg
    return None
