"""Writes tests/interface.txt: every public name, with its parameters. Run it after adding to the interface.

    python -m scripts.interface

A line may be added, or gain an optional parameter. Any other change breaks users' programs.
"""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer.main

import tirx_cuda
from tirx_cuda.cli.application import app

PATH = Path(__file__).resolve().parent.parent / "tests" / "interface.txt"
# The library makes the other classes' instances, so their constructors are private.
_MADE_BY_USERS = ("AttentionConfig", "GemmConfig", "Output", "Tensor", "TensorMap")


def _parameters(function: Any) -> str:
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
    return str(inspect.Signature(bare))


def _members(cls: type) -> Iterator[tuple[str, Any]]:
    """Those that we wrote, apart from private ones."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("tirx_cuda")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    for name in sorted(names):
        if not name.startswith("_") or name == "__call__":
            yield name, getattr(cls, name, None)


def _describe(name: str, value: Any) -> Iterator[str]:
    if inspect.ismodule(value):
        for member in sorted(getattr(value, "__all__", dir(value))):
            yield from _describe(f"{name}.{member}", getattr(value, member))
    elif inspect.isclass(value):
        if issubclass(value, Exception):
            bases = [base.__name__ for base in value.__mro__[1:-2] if not base.__name__.startswith("_")]
            yield f"{name}: {', '.join(bases)}"
        else:
            yield name + (_parameters(value) if value.__name__ in _MADE_BY_USERS else "")
        for member, attribute in _members(value):
            yield f"{name}.{member}{_parameters(attribute) if callable(attribute) else ''}"
    elif isinstance(value, tirx_cuda.Intrinsic) or inspect.isroutine(value):
        yield name + _parameters(value)
    else:
        yield name


def _commands() -> Iterator[str]:
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        yield from (f"tirx-cuda {name} {' '.join(option.opts)}" for option in command.params)


def text() -> str:
    return "".join(f"{line}\n" for line in (*_describe("tc", tirx_cuda), *_commands()))


if __name__ == "__main__":
    PATH.write_text(text())
