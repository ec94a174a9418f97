"""The registered ops, as plain data."""

import difflib
import inspect
from typing import Any

from tirx_cuda.arch import get_arch
from tirx_cuda.errors import ArchError, Error
from tirx_cuda.registry.codegen import Codegen
from tirx_cuda.registry.names import canonical_name
from tirx_cuda.registry.origin import Origin
from tirx_cuda.registry.table import CODEGEN_REGISTRY
from tirx_cuda.tvm_compat.ops import TVM_CODEGENS


class UnknownOp(Error):
    """Nothing matches a search."""


def search(query: str, builtins: bool) -> list[dict[str, Any]]:
    """The ops whose name or description holds `query`."""
    ops = [_describe(CODEGEN_REGISTRY[name]) for name in sorted(CODEGEN_REGISTRY)]
    if builtins:
        names = {canonical_name(name) for name in TVM_CODEGENS} - set(CODEGEN_REGISTRY)
        ops += [_describe_builtin(name) for name in sorted(names)]
    found = [op for op in ops if query.lower() in f"{op['name']} {op['doc']}".lower()]
    if not found:
        close = difflib.get_close_matches(query, [op["name"].rpartition(".")[2] for op in ops], 1)
        advice = f"did you mean {close[0]}?" if close else "--builtins searches TVM's own ops too"
        raise UnknownOp(f"no op matches {query!r}; {advice}")
    return found


def show(query: str, arch_name: str | None) -> dict[str, Any] | None:
    """One op with its generated source, if `query` is its whole name or the last part of only its name."""
    by_last_part = [name for name in CODEGEN_REGISTRY if name.endswith(f".{query}")]
    codegen = CODEGEN_REGISTRY.get(by_last_part[0] if len(by_last_part) == 1 else query.removeprefix("T."))
    if codegen is None:
        return None
    arch = codegen.example_arch if arch_name is None else get_arch(arch_name)
    try:
        source = codegen.example_source(arch)
    except ArchError:
        raise
    except Error as error:
        source = f"// No example: its source depends on its arguments.\n// {error}"
    return _describe(codegen) | {"source_arch": arch.name, "source": source}


def check(ops: list[dict[str, Any]], arch_name: str | None, in_detail: bool) -> dict[str, dict[str, Any]]:
    """Checks the ops. By architecture: where the code ran, and in detail each call's error and cost.

    For one architecture, the ops that it lacks are left out, unless that is all of them.
    """
    from tirx_cuda.checking import api, costs  # listing ops need not wait for the compiler

    codegens = [CODEGEN_REGISTRY[op["name"]] for op in ops]
    codegens = [c for c in codegens if arch_name is None or c.exists_on(get_arch(arch_name))] or codegens
    report = {}
    for name, result in api.examine([c.name for c in codegens], arch_name, measures=in_detail).items():
        arch, counts = get_arch(name), dict[str, int]()
        for codegen in codegens:
            counts |= costs.instructions(codegen, arch) if in_detail and codegen.exists_on(arch) else {}
        worst = {str(d.case): d for d in sorted(result.deviations, key=lambda deviation: deviation.ulps)}
        calls = [
            {
                "call": call,
                "max_ulps": worst[call].ulps if call in worst else None,
                "at": (worst[call].where or None) if call in worst else None,
                "sass_instructions": counts.get(call),
            }
            for call in counts | worst
        ]
        report[name] = {"where": result.place, "calls": calls}
    return report


def _describe(codegen: Codegen) -> dict[str, Any]:
    return {
        "name": codegen.name,
        "signature": str(codegen.signature),
        "arch": codegen.arch and codegen.arch.name,
        "effect": codegen.example_effect().name.lower(),
        "doc": inspect.getdoc(codegen.definition) or "",
        "defined_in": f"{codegen.origin.file}:{codegen.origin.line}",
    }


def _describe_builtin(name: str) -> dict[str, Any]:
    origin = Origin.of(TVM_CODEGENS[name])
    where = f"{origin.file}:{origin.line}"
    return {
        "name": name,
        "signature": "",
        "arch": None,
        "effect": "",
        "doc": "TVM's own.",
        "defined_in": where,
    }
