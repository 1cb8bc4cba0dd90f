"""Imports run one way, in the order of the table in docs/architecture.md."""

import ast
import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "jaxmc").rglob("*.py")
}


def imports(module):
    found = set()
    for node in ast.walk(ast.parse(FILES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in FILES else node.module for name in names}
    return found & FILES.keys()


def part(module):
    return [*module.split("."), "__init__"][1]


def layers():
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    table = page.split("## Layers")[1].split("\n## ")[0]
    rows = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    return {name: depth for depth, row in enumerate(rows) for name in re.findall(r"`(\w+)`", row)}


def test_the_table_names_every_part():
    assert layers().keys() == set(map(part, FILES))


def test_no_module_imports_from_a_later_layer():
    depth = layers()
    pairs = [(module, other) for module in FILES for other in imports(module)]
    assert [(a, b) for a, b in pairs if depth[part(b)] > depth[part(a)]] == []


def test_there_are_no_cycles():
    graphlib.TopologicalSorter({module: imports(module) for module in FILES}).prepare()
