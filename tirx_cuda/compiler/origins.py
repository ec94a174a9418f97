"""Which of a host function's tensors each of its pointers and tensor maps leads to."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from tirx_cuda.tvm_compat import packed
from tirx_cuda.tvm_compat.nodes import identity, nodes_in, op_name


class Origins:
    """A tensor is known by its place among the function's arguments."""

    def __init__(self, host: ir.IRModule, kernels: Collection[str]) -> None:
        self._places: dict[int, set[int]] = defaultdict(set)  # by variable
        self._names: dict[int, str] = {}  # by place
        self._passed: list[tuple[str, list[set[int]]]] = []  # to a kernel, for each of its parameters
        self._escaped: set[int] = set()  # to any other function
        for statement in nodes_in(host, tirx.Bind, tirx.DeclBuffer, tirx.BufferStore, tirx.Evaluate):
            if not isinstance(statement, tirx.Evaluate):
                self._define(statement)
            elif (name := packed.callee_of(call := statement.value)) in kernels:
                self._passed.append((name, [self._of([arg]) for arg in call.args[1:]]))
            elif tensor_map := packed.tensor_map_of(call):
                self._store(tensor_map.where, tensor_map.data)
            elif op_name(call) == "tirx.tvm_struct_set":
                self._store(call.args[0], call.args[-1])
            else:
                self._escaped |= self._of([call])

    def names(self, pointer: ir.Expr) -> list[str]:
        return [self._names[place] for place in sorted(self._of([pointer])) if place in self._names]

    def written(self, by_kernel: Mapping[str, Iterable[int]]) -> list[int]:
        """The tensors that may be written, given the parameters that each kernel may write through."""
        reached = (passed[place] for name, passed in self._passed for place in by_kernel[name])
        return sorted(self._escaped.union(*reached) & set(self._names))

    def _store(self, where: ir.Expr, value: ir.Expr) -> None:
        for var in nodes_in(where, ir.Var):
            self._places[identity(var)] |= self._of([value])

    def _define(self, statement: Any) -> None:
        var = statement.var if isinstance(statement, tirx.Bind) else statement.buffer
        value = statement.data if isinstance(statement, tirx.DeclBuffer) else statement.value
        if packed.field_of(value) in (None, packed.DATA, packed.VALUE):  # so a tensor's shape leads nowhere
            self._places[identity(var)] |= self._of([value])
        if isinstance(statement, tirx.DeclBuffer):
            for place in self._places[identity(var)]:
                self._names.setdefault(place, str(var.name))

    def _of(self, values: list[Any]) -> set[int]:
        places: set[int] = set()

        def visit(node: Any) -> Any:
            if (place := packed.place_of(node, packed.VALUE)) is not None:
                places.add(place)
            is_data = op_name(node) == "tirx.buffer_data"
            places.update(self._places.get(identity(node.args[0] if is_data else node), ()))
            return tvm_ffi.WalkResult.SKIP if is_data else None  # or it would go on to the buffer's sizes

        tvm_ffi.structural_walk(values, ((ir.Var, ir.Call), visit), order="pre")
        return places
