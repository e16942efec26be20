"""Rules of the design that import-linter cannot see."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "src" / "anygpu"
# These find backends, or show their names to the user. All else is written for any device.
MAY_NAME_BACKENDS = {"_backends", "_runtime", "cli"}
BACKENDS = re.compile(r"vulkan|webgpu|wgpu|wgsl|opencl|spir_?v|llvm|_backends|nvidia", re.I)
IDENTITY = ("adapter.description", "adapter.driver", "device.name")


def ties_to_a_backend(source):
    """Lines whose code names a backend, or tests which device it has. Docstrings may do either."""
    if not BACKENDS.search(source) and not any(name in source for name in IDENTITY):
        return []  # parsing every file takes seconds
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    found = set()
    for node in nodes:
        words = [value for _, value in ast.iter_fields(node) if isinstance(value, str)]
        if node not in docstrings and any(map(BACKENDS.search, words)):
            found.add(node.lineno)
        if isinstance(node, ast.Compare):
            sides = [ast.unparse(side) for side in (node.left, *node.comparators)]
            if any(side.endswith(IDENTITY) for side in sides):
                found.add(node.lineno)
    return sorted(found)


@pytest.mark.parametrize(
    ("source", "lines"),
    [
        ('"""Vulkan leaves it open."""\nx = 1  # llvmpipe', []),
        ('kinds = {"WebGPU": 15}', [1]),
        ("x = 1\nfrom anygpu._backends import cpu", [2]),
        ('if x.device.name == "cpu": pass', [1]),
        ('slow = "Adreno" in device.adapter.description', [1]),
    ],
)
def test_ties_are_found(source, lines):
    assert ties_to_a_backend(source) == lines


def test_operators_choose_by_capability_and_never_by_backend():
    ties = [
        f"{file.relative_to(PACKAGE)}:{line}"
        for file in PACKAGE.rglob("*.py")
        if file.relative_to(PACKAGE).parts[0] not in MAY_NAME_BACKENDS
        for line in ties_to_a_backend(file.read_text(encoding="utf-8"))
    ]
    assert ties == []


def run_time_imports(node):
    """The modules that may be meant by each import, within functions too."""
    if isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
        yield node.module
    elif not (isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test)):
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.stmt | ast.ExceptHandler | ast.match_case):
                yield from run_time_imports(child)


def test_no_files_import_one_another_in_a_circle():
    files = {
        ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts): file
        for file in PACKAGE.rglob("*.py")
    }
    imports = {
        name: files.keys() & run_time_imports(ast.parse(file.read_bytes()))
        for name, file in files.items()
    }
    assert "anygpu._core.layout" in imports["anygpu._core.array"]
    graphlib.TopologicalSorter(imports).prepare()  # raises CycleError, which names the circle
