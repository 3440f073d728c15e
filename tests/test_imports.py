"""The direction of imports, which pyproject.toml states."""

import ast
from pathlib import Path

from importlinter.cli import lint_imports

from gguf2ir import late


def test_imports_point_one_way():
    assert lint_imports(str(Path(__file__).parents[1] / "pyproject.toml"), no_cache=True) == 0


def test_functions_import_nothing_but_windows_own_modules():
    """What is slow to import goes through `gguf2ir.late`."""
    trees = (ast.parse(path.read_bytes()) for path in Path(late.__file__).parent.rglob("*.py"))
    functions = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    inner = (node for function in functions for node in ast.walk(function))
    found = {ast.unparse(node) for node in inner if isinstance(node, ast.Import | ast.ImportFrom)}
    assert found == {"import _winapi", "import msvcrt"}
