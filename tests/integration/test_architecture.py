"""What import-linter cannot state: no private member is used from another package, and no files form a circle."""

import ast
import graphlib
from collections import defaultdict

import grimp

from tests.support.runs import ROOT

TREES = {path.relative_to(ROOT): ast.parse(path.read_text()) for path in (ROOT / "raynpu").rglob("*.py")}
# Members of multiprocessing and torch that share a name with one of ours.
OF_LIBRARIES = {
    ("raynpu/launch/torchrun.py", "_listener"),
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr


def used_from_outside(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls", "super()"):
            yield node.attr
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("raynpu"):
            yield from (alias.name for alias in node.names)


def test_no_package_uses_anothers_private_members():
    homes = defaultdict(set)
    for path, tree in TREES.items():
        for name in filter(is_private, defined_in(tree)):
            homes[name].add(path.parts[1])
    uses = {(str(path), name) for path, tree in TREES.items() for name in used_from_outside(tree) if name in homes}
    assert {(path, name) for path, name in uses if path.split("/")[1] not in homes[name]} == OF_LIBRARIES


def test_no_files_import_each_other_in_a_circle():
    graph = grimp.build_graph("raynpu", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 200
