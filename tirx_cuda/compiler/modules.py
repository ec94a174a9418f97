"""A module of several public functions, as a module for each."""

from typing import Any

from tvm import ir

from tirx_cuda.compiler.lower import as_module
from tirx_cuda.tvm_compat.nodes import calls_in


def split(func: Any) -> dict[str, ir.IRModule]:
    """A module for each public function, by name. All that it calls is in there as private functions."""
    module = as_module(func)
    public = {str(f.attrs["global_symbol"]): var for var, f in module.functions.items() if _is_public(f)}
    if len(public) == 1:
        return dict.fromkeys(public, module)
    return {name: _rooted_at(module, public[name]) for name in sorted(public)}


def is_called(name: str, modules: dict[str, ir.IRModule]) -> bool:
    """Whether another public function calls this one, which may then be no kernel by itself."""
    (own,) = (var.name_hint for var, function in modules[name].functions.items() if _is_public(function))
    return any(own in module for other, module in modules.items() if other != name)


def _is_public(function: Any) -> bool:
    return "global_symbol" in function.attrs


def _rooted_at(module: ir.IRModule, root: ir.GlobalVar) -> ir.IRModule:
    functions, waiting = {}, [root]
    while waiting:
        if (var := waiting.pop()) not in functions:
            function = module[var]
            functions[var] = function if var.same_as(root) else function.without_attr("global_symbol")
            waiting += [call.op for call in calls_in(function) if isinstance(call.op, ir.GlobalVar)]
    return ir.IRModule(functions, attrs=module.attrs)
