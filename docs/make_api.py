"""Rewrite api.md from the docstrings: `python docs/make_api.py`."""

import ast
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

from jaxmc.model.constraints import Constraint

MODULES = (
    "jaxmc",
    "jaxmc.dist",
    "jaxmc.diagnostics",
    "jaxmc.tuning",
    "jaxmc.plot",
    "jaxmc.testing",
)
PAGE = Path(__file__).with_name("api.md")


def definition(value) -> ast.FunctionDef | ast.ClassDef:
    # The source, unlike `inspect.signature`, reads the same under every Python and JAX.
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


def signature(function: ast.FunctionDef) -> str:
    for node in ast.walk(function.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    return "(" + re.sub(r"^(self|cls)(, |$)", "", ast.unparse(function.args)) + ")"


def markdown(docstring: str | None) -> str:
    """The docstring, with its `Args:` and `Attributes:` sections as lists."""
    prose, *sections = re.split(r"^(?:Args|Attributes):\n", docstring or "", flags=re.MULTILINE)
    lists = [re.sub(r"^    ([\w*]+):", r"- `\1`:", text, flags=re.MULTILINE) for text in sections]
    return (prose + "".join(lists).replace("\n        ", "\n  ")).strip()


def describe(name: str, value) -> Iterator[str]:
    node = definition(value)
    members = [x for x in node.body if isinstance(x, ast.FunctionDef)]
    yield f"### {name}"
    called = [node] if inspect.isfunction(value) else [x for x in members if x.name == "__init__"]
    yield from (f"`{name}{signature(function)}`" for function in called)
    yield markdown(ast.get_docstring(node))
    for member in members if inspect.isclass(value) else ():
        if (text := ast.get_docstring(member)) and not member.name.startswith("_"):
            is_property = any("property" in ast.unparse(x) for x in member.decorator_list)
            yield f"#### `{name}.{member.name}{'' if is_property else signature(member)}`"
            yield markdown(text)


def paragraphs() -> Iterator[str]:
    yield "# API reference"
    yield "Generated from the docstrings by `python docs/make_api.py`."
    for module in map(importlib.import_module, MODULES):
        yield f"## {module.__name__}"
        yield markdown(module.__doc__)
        public = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
        if fixed := [f"`{name}`" for name, x in public.items() if isinstance(x, Constraint)]:
            yield f"[Constraints](models.md#constraints) with no arguments: {', '.join(fixed)}."
        for name, value in public.items():
            if inspect.isfunction(value) or inspect.isclass(value):
                yield from describe(name, value)


def render() -> str:
    return "\n\n".join(filter(None, paragraphs())) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
