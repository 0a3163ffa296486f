"""The package's shape: imports run one way, and other libraries' private names stand in `compat` alone."""

import ast
import graphlib
import re

import pytest

from tests.oracle import ROOT

PACKAGE = ROOT / "pyfact"
SOURCES = {".".join(file.relative_to(ROOT).with_suffix("").parts): file for file in sorted(PACKAGE.rglob("*.py"))}
TREES = {name: ast.parse(file.read_bytes()) for name, file in SOURCES.items()}
OF_NAMED_TUPLES = {"_replace", "_fields", "_asdict", "_make"}
COMPAT = {name for name in SOURCES if name.startswith("pyfact.compat.")}
# Endings and beginnings of longer names, and the module in which the type of a CSV reader is declared.
NOT_ATTRIBUTES = {"_adapter", "_criteria", "_csv", "_ids", "_init", "_per_second", "_processor", "_proj"}
NOT_ATTRIBUTES |= {"_proj_weight", "_reset", "_strings", "_token_id", "_weight"}


def at_import(node):
    """The statements that run when the module is imported."""
    for child in ast.iter_child_nodes(node):
        condition = ast.unparse(child.test) if isinstance(child, ast.If) else ""
        is_deferred = isinstance(child, ast.FunctionDef) or condition == "TYPE_CHECKING"
        if isinstance(child, ast.stmt) and not is_deferred:
            yield child
            yield from at_import(child)


def imported_by(name):
    for node in at_import(TREES[name]):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = ".".join(name.split(".")[: -node.level] + [node.module] * bool(node.module))
            for alias in node.names:
                options = f"{base}.{alias.name}", f"{base}.{alias.name}.__init__", base, f"{base}.__init__"
                yield from [option for option in options if option in SOURCES][:1]


def test_no_module_is_in_an_import_circle():
    graph = {name: set(imported_by(name)) - {name} for name in SOURCES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCES)


@pytest.mark.parametrize("folder", ["pyfact", "pyfact.models"])
def test_no_folder_is_in_an_import_circle(folder):
    def part(name):
        return name.removeprefix(f"{folder}.").partition(".")[0]

    graph = {}
    for name in [name for name in SOURCES if name.startswith(f"{folder}.")]:
        inside = {part(other) for other in imported_by(name) if other.startswith(f"{folder}.")}
        graph.setdefault(part(name), set()).update(inside - {part(name)})
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph) > 5


def test_no_folder_is_a_heap():
    folders = {file.parent for file in (*SOURCES.values(), *(ROOT / "kernels").rglob("*.py"))}
    assert [folder.name for folder in folders if len(list(folder.glob("[!_]*.py"))) > 20] == []


def names_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "super()"):
            yield node.attr
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (*node.module.split("."), *(alias.name for alias in node.names))


def private_names(modules):
    names = {name for module in modules for name in names_in(TREES[module]) if re.fullmatch(r"_[A-Za-z]\w*", name)}
    return {name for name in names - OF_NAMED_TUPLES if not name.startswith("_pyfact")}


def test_private_names_of_other_libraries_stand_in_compat():
    nodes = [node for tree in TREES.values() for node in ast.walk(tree)]
    ours = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    assert private_names(set(TREES) - COMPAT) - ours == NOT_ATTRIBUTES


def test_each_private_name_in_compat_is_pinned():
    pins = set(re.findall(r"\w+", (ROOT / "tests" / "test_compat.py").read_text()))
    assert private_names(COMPAT) - pins == set()
