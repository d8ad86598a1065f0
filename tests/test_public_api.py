"""Pins the public names, signatures and flags. A line of the pin may be widened, but never lost.

`python -m tests.test_public_api > tests/data/public-api.txt` writes it anew after an addition.
"""

import ast
import contextlib
import importlib
import inspect
import pkgutil
import textwrap

import pytest
import typer.main

import obsbuf.integrations
from obsbuf._cli import app
from tests.support import ROOT

ADAPTERS = [each.name for each in pkgutil.iter_modules(obsbuf.integrations.__path__)]
MODULES = ["obsbuf", *(f"obsbuf.integrations.{name}" for name in ADAPTERS if name[0] != "_")]
PROTOCOLS = ["init", "call", "len", "iter", "contains", "getitem", "setitem", "enter", "exit"]


def pinned():
    sections = (ROOT / "tests/data/public-api.txt").read_text("utf-8").strip().split("\n\n")
    return {title.strip("[]"): lines for title, *lines in map(str.splitlines, sections)}


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def attributes(kind):
    """Those that a class declares, or that its methods set."""
    names = set(inspect.get_annotations(kind)) | set(getattr(kind, "__slots__", ()))
    for method in filter(inspect.isfunction, vars(kind).values()):
        with contextlib.suppress(OSError):  # a dataclass's own methods have no source
            for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(method)))):
                is_set = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
                if is_set and getattr(node.value, "id", None) == "self":
                    names.add(node.attr)
    return names


def members(name, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("obsbuf")]
    bases = [b.__name__ for b in kind.__mro__[1:-1] if b not in ours or b.__module__ == "obsbuf"]
    yield f"class {name}({', '.join(bases[:1])})"
    for member in sorted({each for base in ours for each in {*vars(base), *attributes(base)}}):
        if member[0] != "_" or member in [f"__{each}__" for each in PROTOCOLS]:
            value = getattr(kind, member, None)
            yield f"{name}.{member}{signature(value) if callable(value) else ''}"


def surface(module_name):
    module = importlib.import_module(module_name)
    for name in sorted(module.__all__):
        value = getattr(module, name)
        yield from members(name, value) if inspect.isclass(value) else [name + signature(value)]
    if module is obsbuf:  # classes that are handed out, but not exported
        yield from members(
            "Writer", inspect.signature(obsbuf.ReplayBuffer.writer).return_annotation
        )
        with obsbuf.Demos.open(ROOT / "tests/data/demos-1.h5") as demos:
            yield from members("Episode", type(demos[0]))


def commands():
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        for each in command.params:
            flags = "|".join([*each.opts, *each.secondary_opts])
            yield f"{name} {flags}" + ("" if each.required else f" = {each.default}")


def test_the_public_modules_are_those_pinned():
    assert list(pinned()) == [*MODULES, "commands"]


@pytest.mark.parametrize("module", MODULES)
def test_names_and_signatures_are_as_pinned(module):
    try:
        found = list(surface(module))
    except ImportError as error:
        if ((error.__cause__ or error).name or "").startswith("obsbuf"):
            raise
        pytest.skip(f"needs its framework: {error}")
    assert found == pinned()[module]


def test_commands_and_flags_are_as_pinned():
    assert list(commands()) == pinned()["commands"]


if __name__ == "__main__":
    sections = {module: surface(module) for module in MODULES} | {"commands": commands()}
    print("\n\n".join("\n".join([f"[{title}]", *lines]) for title, lines in sections.items()))
