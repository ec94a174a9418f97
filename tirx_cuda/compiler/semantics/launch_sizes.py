"""A launch's size may be given a name first, as in `blocks = (n + 127) // 128`.

That name is a variable of the threads, and the host needs the size before any of them exists. So the size
takes the variable's formula instead.
"""

from typing import Any

from tvm import ir, tirx

from tirx_cuda.compiler.semantics.nodes import is_local, loop_with, refusal
from tirx_cuda.registry import compat
from tirx_cuda.registry.compat import identity, nodes_in, rewrite


def spell_out_launch_sizes(function: tirx.PrimFunc) -> tirx.Stmt:
    def formula(load: Any, launch: Any, seen: frozenset[int]) -> Any:
        key, name = identity(load.source), load.source.name
        values = [s.value for s in nodes_in(function.body, tirx.BufferStore) if identity(s.buffer) == key]
        if not is_local(load.source):
            raise refusal(
                launch, f"a launch's size cannot be read from {name}; pass it as a scalar parameter"
            )
        if len(values) != 1 or key in seen or compat.side_effects_in(values):
            raise refusal(
                launch, f"{name} sizes a launch, so assign it just once, from parameters and shapes"
            )
        return rewrite(values[0], ir.TensorLoad, lambda inner: formula(inner, launch, seen | {key}))

    def visit(launch: Any) -> tirx.Stmt:
        def spelled(size: Any) -> Any:
            return rewrite(size, ir.TensorLoad, lambda load: formula(load, launch, frozenset()))

        if isinstance(launch, tirx.ScopeIdDefStmt):
            return spelled(launch)
        return loop_with(launch, extent=spelled(launch.extent)) if compat.starts_threads(launch) else launch

    return rewrite(function.body, (tirx.ScopeIdDefStmt, tirx.For), visit)
