"""Statements rewritten so that minja gives each name the value that Jinja2 does."""
# ruff: noqa: N802, N815 (Jinja2 names the visitor's methods)

from itertools import count

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

# minja keeps its filters among the variables.
MINJA_FILTERS = frozenset(
    "count default dictsort e equalto escape indent int items join last length list lower map reject rejectattr "  # noqa: SIM905
    "safe select selectattr string tojson trim unique upper".split()
)
_RESERVED = MINJA_FILTERS | {"null", "del"}


def bound_names(tree: nodes.Node) -> set[str]:
    """The names that assignments, loops and macros give a value."""
    return {node.name for node in nodes.Template([tree]).find_all(nodes.Name) if node.ctx != "load"}


def _load(name: str) -> nodes.Name:
    return nodes.Name(name, "load")


def _assign(name: str, value: nodes.Expr) -> nodes.Assign:
    return nodes.Assign(nodes.Name(name, "store"), value)


class ScopeRewriter(NodeTransformer):
    def __init__(self, tree: nodes.Template) -> None:
        self._tree = tree
        self._renamed = bound_names(tree) & _RESERVED
        self._macros = {macro.name for macro in tree.find_all(nodes.Macro)}
        self._numbers = count(1)

    def visit_Name(self, node: nodes.Name | nodes.NSRef) -> nodes.Node:
        node.name = self._safe(node.name)
        return node

    visit_NSRef = visit_Name

    def visit_Call(self, node: nodes.Call) -> nodes.Node:
        if isinstance(node.node, nodes.Name) and node.node.name in self._macros:
            for keyword in node.kwargs:
                keyword.key = self._safe(keyword.key)
        return self.generic_visit(node)

    def visit_Macro(self, node: nodes.Macro) -> nodes.Node:
        """For an argument that is not passed, minja would take a variable of that name from outside."""
        self.generic_visit(node)
        node.defaults = [*(_load("_undefined") for _ in node.args[len(node.defaults) :]), *node.defaults]
        return node

    def visit_For(self, node: nodes.For) -> list[nodes.Node]:
        """minja carries what one pass sets into the next, and lets the loop's variable replace an outer one."""
        self.generic_visit(node)
        targets = bound_names(node.target)
        carried = sorted(_set_by_some_passes(node.body) - targets)
        replaced = sorted(targets & _read_outside_loops(self._tree))
        number = next(self._numbers)
        saves = [_assign(f"_{name}_{number}", _load(name)) for name in (*carried, *replaced)]
        node.body[:0] = [_assign(name, _load(f"_{name}_{number}")) for name in carried]
        return [*saves, node, *(_assign(name, _load(f"_{name}_{number}")) for name in replaced)]

    def visit_AssignBlock(self, node: nodes.AssignBlock) -> list[nodes.Node]:
        self.generic_visit(node)
        if node.filter is None and isinstance(node.target, nodes.Name):
            return [node]
        block, text = self._captured(node.body, node.filter)
        return [block, nodes.Assign(node.target, text)]

    def visit_FilterBlock(self, node: nodes.FilterBlock) -> list[nodes.Node]:
        self.generic_visit(node)
        block, text = self._captured(node.body, node.filter)
        return [block, nodes.Output([text])]

    def visit_ExprStmt(self, node: nodes.ExprStmt) -> nodes.Node:
        return _assign("_", self.visit(node.node))

    def _captured(self, body: list[nodes.Node], chain: nodes.Filter | None) -> tuple[nodes.Node, nodes.Expr]:
        """A block that keeps the output of `body`, and that output passed through the filters."""
        name = f"_block_{next(self._numbers)}"
        for link in [chain, *chain.find_all(nodes.Filter)] if chain else ():
            link.node = link.node or _load(name)
        return nodes.AssignBlock(nodes.Name(name, "store"), None, body), chain or _load(name)

    def _safe(self, name: str) -> str:
        return f"{name}_" if name in self._renamed else name


def _set_by_some_passes(body: list[nodes.Node]) -> set[str]:
    """The names that a loop's body may read before it sets them."""
    names, read, fresh = set(), set(), set()
    for statement in body:
        read |= {node.name for node in statement.find_all(nodes.Name) if node.ctx == "load"}
        names |= _set_in_scope(statement)
        if isinstance(statement, nodes.Assign):
            fresh |= bound_names(statement) - read
    return names - fresh


def _set_in_scope(node: nodes.Node) -> set[str]:
    if isinstance(node, nodes.If):
        return set().union(*map(_set_in_scope, (*node.body, *node.elif_, *node.else_)))
    return bound_names(node.target) if isinstance(node, nodes.Assign | nodes.AssignBlock) else set()


def _read_outside_loops(node: nodes.Node, hidden: frozenset[str] = frozenset()) -> set[str]:
    """The names that are read where no loop has them as its variable, or that nested loops share."""
    if isinstance(node, nodes.Name):
        return {node.name} - hidden if node.ctx == "load" else set()
    names: set[str] = set()
    if isinstance(node, nodes.For):
        targets = bound_names(node.target)
        names, hidden = targets & hidden | _read_outside_loops(node.iter, hidden), hidden | targets
    return names.union(*(_read_outside_loops(child, hidden) for child in node.iter_child_nodes(exclude=("iter",))))
