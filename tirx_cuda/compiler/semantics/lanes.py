"""Vectors are moved whole and computed lane by lane.

TVM's printer knows only some vectors: it has no type for 8 bools or 3 halves, makes a bool's lane 16 bits
wide, and cannot gather, fill or select most narrow types. The hardware computes on lanes in any case. So a
vector is loaded into registers by the widest aligned accesses, each lane is a scalar expression, and the
result is stored likewise. Intrinsics and packed conversions still get whole vectors.
"""

import math
from typing import Any

import tvm
from tvm import ir, tirx

from tirx_cuda.registry.table import codegen_of
from tirx_cuda.tvm_compat.nodes import IF_THEN_ELSE, dtype_of, identity, nodes_in, op_name, rewrite
from tirx_cuda.tvm_compat.pieces import (
    ADDRESS_OF,
    Type,
    call_with,
    exists_in_cuda,
    parse_type,
    refusal,
    registers,
    sequence,
    type_of,
    vector,
)

_WIDEST = 128  # bits in one access
_LANE_BY_LANE = ("tirx.call_pure_extern", "tirx.isnan", "prim.likely", IF_THEN_ELSE)
_SHUFFLES = "tirx.cuda.__shfl"
_STATEMENTS = (tirx.BufferStore, tirx.Bind, tirx.Evaluate, tirx.IfThenElse)
_VECTORS = (tirx.Ramp, tirx.Broadcast, tirx.Shuffle)


def split_vectors(function: tirx.PrimFunc) -> tirx.Stmt:
    declared = [node.buffer for node in nodes_in(function.body, tirx.AllocBuffer, tirx.DeclBuffer)]
    has_vectors = any(_element_of(buffer).lanes > 1 for buffer in declared)
    if not (has_vectors or nodes_in(function.body, *_VECTORS)):
        return function.body
    return rewrite(function.body, _STATEMENTS, _Splitter().statement)


def _element_of(buffer: Any) -> Type:
    return parse_type(str(buffer.ty.dtype))


def _remainder(index: Any, lanes: int) -> int | None:
    """`index % lanes`, if that is known. A remainder that is surely not 0 may be given as any other."""
    known = tvm.sym.Analyzer().modular_set(index)
    step = math.gcd(known.coeff, lanes)
    return known.base % step if step == lanes or known.base % step else None


def _start_of(index: Any) -> Any:
    """The first index of a contiguous vector of indices; None for any other."""
    is_contiguous = isinstance(index, tirx.Ramp) and isinstance(index.stride, tirx.IntImm)
    return index.base if is_contiguous and index.stride.value == 1 else None


def _span(start: Any, offset: int, lanes: int) -> list[Any]:
    first = tirx.Add(start, tirx.IntImm(start.ty, offset)) if offset else start
    return [first if lanes == 1 else tirx.Ramp(first, tirx.IntImm(start.ty, 1), lanes)]


def _is_one_access(buffer: Any, index: Any) -> bool:
    element, lanes = _element_of(buffer), type_of(index).lanes
    if not exists_in_cuda(parse_type(vector(element.element, element.lanes * lanes))):
        return False
    start = _start_of(index)
    return lanes == 1 or (element.lanes == 1 and start is not None and _remainder(start, lanes) == 0)


class _Splitter:
    def __init__(self) -> None:
        self.before: list[tirx.Stmt] = []
        self.span = None
        self.named: dict[int, tuple[Any, list[Any]]] = {}  # each vector variable, and its lanes
        self.computed: dict[int, list[Any]] = {}  # the lanes of the statement's operators
        self.is_guarded = False  # whether the expression may not run, so that nothing may load it earlier

    def statement(self, stmt: Any) -> tirx.Stmt:
        value = stmt.condition if isinstance(stmt, tirx.IfThenElse) else stmt.value
        indices = list(stmt.indices) if isinstance(stmt, tirx.BufferStore) else []
        parts = nodes_in([value, *indices], *_VECTORS, ir.TensorLoad, ir.Call, tirx.Var, tirx.Cast)
        kinds = [kind for kind in map(type_of, parts) if kind.lanes > 1]
        if not kinds:
            return stmt
        self.before, self.span, self.computed = [], stmt.span, {}
        if any(kind.bits < 8 for kind in kinds):  # their lanes have no addresses
            stmt = rewrite(stmt, tirx.Var, lambda v: self.whole(v) if identity(v) in self.named else v)
        elif isinstance(stmt, tirx.IfThenElse):
            stmt = tirx.IfThenElse(self.whole(value), stmt.then_case, stmt.else_case, stmt.span)
        elif isinstance(stmt, tirx.Evaluate):
            stmt = tirx.Evaluate(self.whole(value), stmt.span)
        elif isinstance(stmt, tirx.BufferStore):
            self.compute_from_the_leaves(value)
            self.store(stmt.buffer, indices[0], value)
            return sequence(self.before)
        elif type_of(value).lanes > 1:
            self.named[identity(stmt.var)] = stmt.var, _elements(self.in_registers(value))
            return sequence(self.before)
        else:
            stmt = tirx.Bind(stmt.var, self.whole(value), stmt.span)
        return sequence([*self.before, stmt])

    def emit(self, buffer: Any, value: Any, indices: list[Any]) -> None:
        self.before.append(tirx.BufferStore(buffer, value, indices, self.span))

    # Memory

    def view(self, buffer: Any, dtype: str) -> Any:
        if str(buffer.ty.dtype) == dtype:
            return buffer
        scope = buffer.ty.storage_scope
        view = tirx.decl_buffer(buffer.ty.shape, dtype, buffer.name, scope=scope, layout=None)
        self.before.append(tirx.DeclBuffer(view, data=buffer.data))
        return view

    def as_scalars(self, buffer: Any, index: Any) -> tuple[Any, Any]:
        """The same access, to a buffer of scalars."""
        element = _element_of(buffer)
        if element.lanes == 1:
            return buffer, index
        starts = [tirx.Mul(i, tirx.IntImm(i.ty, element.lanes)) for i in self.lanes(index)]
        ramps = [_span(start, 0, element.lanes)[0] for start in starts]
        every = list(range(len(ramps) * element.lanes))
        return self.view(buffer, element.element), ramps[0] if len(ramps) == 1 else tirx.Shuffle(ramps, every)

    def copies(self, target: Any, to: Any, source: Any, start: Any, lanes: int, width: int) -> tirx.Stmt:
        if _element_of(source).kind == "bool":
            target, source = self.view(target, "uint8"), self.view(source, "uint8")
        return sequence(
            tirx.BufferStore(
                target, tirx.BufferLoad(source, _span(start, i, width)), _span(to, i, width), self.span
            )
            for i in range(0, lanes, width)
        )

    def load(self, load: Any) -> Any:
        """Into registers, by wide accesses. None if there can be none."""
        buffer, index = self.as_scalars(load.source, load.indices[0])
        kind, start = type_of(load), _start_of(index)
        width = math.gcd(kind.lanes, _WIDEST // kind.bits)
        while start is not None and width > 1 and _remainder(start, width) != 0:
            width //= 2
        if start is None or width == 1 or self.is_guarded:
            return None
        held = registers("lanes", kind.element, kind.lanes, self.before)
        self.before.append(self.copies(held, tirx.const(0), buffer, self.whole(start), kind.lanes, width))
        return held

    def store(self, buffer: Any, index: Any, value: Any) -> None:
        kind = type_of(value)
        if _is_one_access(buffer, index) and (kind.lanes == 1 or self.stays_whole(value)):
            return self.emit(buffer, self.whole(value), [self.index(index)])
        held = self.in_registers(value)
        buffer, index = self.as_scalars(buffer, index)
        start, width = _start_of(index), math.gcd(kind.lanes, _WIDEST // kind.bits)
        if start is None:
            places = [tirx.Var("at", lane.ty) for lane in self.lanes(index)]  # before any store changes them
            self.before += map(tirx.Bind, places, self.lanes(index))
            for place, lane in zip(places, _elements(held), strict=True):
                self.emit(buffer, lane, [place])
            return None
        start = self.whole(start)
        while (remainder := _remainder(start, width)) not in (0, None):
            width //= 2
        stores = self.copies(buffer, start, held, tirx.const(0), kind.lanes, width)
        if remainder is None:  # NVRTC often knows more, and then removes the test
            is_aligned = tirx.EQ(start & tirx.IntImm(start.ty, width - 1), tirx.IntImm(start.ty, 0))
            singly = self.copies(buffer, start, held, tirx.const(0), kind.lanes, 1)
            stores = tirx.IfThenElse(is_aligned, stores, singly, self.span)
        return self.before.append(stores)

    def index(self, index: Any) -> Any:
        """The index of one access, with any vectors inside it split."""
        start = _start_of(index)
        return self.whole(index) if start is None else _span(self.whole(start), 0, type_of(index).lanes)[0]

    def in_registers(self, value: Any) -> Any:
        kind = type_of(value)
        if isinstance(value, ir.TensorLoad) and (held := self.load(value)) is not None:
            return held
        held = registers("lanes", kind.element, kind.lanes, self.before)
        if self.stays_whole(value) and not isinstance(value, ir.TensorLoad):
            self.emit(held, self.whole(value), _span(tirx.const(0), 0, kind.lanes))
        elif op_name(value) == IF_THEN_ELSE and not self.is_guarded:
            condition, outer, branches = self.whole(value.args[0]), self.before, []
            for branch in list(value.args)[1:]:
                self.before = []
                self.store(held, _span(tirx.const(0), 0, kind.lanes)[0], branch)
                branches.append(sequence(self.before))
            self.before = [*outer, tirx.IfThenElse(condition, *branches, self.span)]
        else:
            for i, lane in enumerate(self.compute(value)):
                self.emit(held, lane, [i])
        return held

    # Expressions

    def stays_whole(self, value: Any) -> bool:
        """Whether TVM prints this vector rightly as one value, given its operands."""
        if isinstance(value, ir.TensorLoad):
            return _is_one_access(value.source, value.indices[0])
        if isinstance(value, tirx.Cast):
            source, target = type_of(value.value), type_of(value)
            is_packed = source.kind == target.kind == "float" and source.lanes in (2, 4)
            return is_packed and sorted((source.bits, target.bits)) in ([8, 16], [8, 32])
        if isinstance(value, ir.Call):
            name, kinds = op_name(value), list(map(type_of, [value, *value.args]))
            if name in _LANE_BY_LANE or name.startswith(_SHUFFLES):
                return False
            is_elementwise = kinds[0].lanes == kinds[-1].lanes if name == "tirx.reinterpret" else False
            if codegen := codegen_of(value):
                vectors = [
                    type_of(part) for part in (value, *value.args) if not isinstance(part, tirx.Broadcast)
                ]
                is_elementwise = codegen.signature.is_elementwise and not all(map(exists_in_cuda, vectors))
            return not is_elementwise
        return isinstance(value, tirx.Var) and identity(value) not in self.named

    def whole(self, value: Any) -> Any:
        """`value` as one expression that TVM can print."""
        kind = type_of(value)
        if kind.lanes == 1:
            return self.compute(value)[0] if self.has_vectors(value) else value
        if not self.stays_whole(value):
            if not exists_in_cuda(kind) and kind.lanes != 3:
                raise refusal(self, f"CUDA has no {dtype_of(value)} to pass as one operand; pass fewer lanes")
            return tirx.BufferLoad(self.in_registers(value), _span(tirx.const(0), 0, kind.lanes))
        if isinstance(value, ir.TensorLoad):
            return tirx.BufferLoad(value.source, [self.index(value.indices[0])])
        if isinstance(value, tirx.Cast):
            return tirx.Cast(value.ty, self.whole(value.value))
        return self.with_whole_operands(value) if isinstance(value, ir.Call) else value

    @staticmethod
    def has_vectors(value: Any) -> bool:
        parts = nodes_in(value, *_VECTORS, ir.TensorLoad, ir.Call, tirx.Var)
        return any(isinstance(part, tirx.Shuffle) or type_of(part).lanes > 1 for part in parts)

    def with_whole_operands(self, call: ir.Call) -> ir.Call:
        codegen = codegen_of(call)

        def operand(value: Any) -> Any:
            is_spread = isinstance(value, tirx.Broadcast) and codegen and codegen.signature.is_elementwise
            return tirx.Broadcast(self.whole(value.value), value.lanes) if is_spread else self.whole(value)

        return call if op_name(call) == ADDRESS_OF else call_with(call, list(map(operand, call.args)))

    def lanes(self, value: Any) -> list[Any]:
        if type_of(value).lanes == 1:
            return [self.whole(value)]
        if isinstance(value, ir.TensorLoad):
            held = self.load(value)
            return self.compute(value) if held is None else _elements(held)
        is_branch = op_name(value) == IF_THEN_ELSE and not self.is_guarded
        return (
            _elements(self.in_registers(value))
            if is_branch or self.stays_whole(value)
            else self.compute(value)
        )

    def compute_from_the_leaves(self, value: Any) -> None:
        """A traced expression may be deeper than Python can recurse."""
        choices = nodes_in(value, tirx.And, tirx.Or, tirx.Let, ir.Call)
        if all(isinstance(node, ir.Call) and op_name(node) != IF_THEN_ELSE for node in choices):
            for node in nodes_in(value, tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.Min, tirx.Max):
                if type_of(node).lanes > 1:
                    self.computed[identity(node)] = self.compute(node)

    def guarded(self, value: Any) -> list[Any]:
        outer, self.is_guarded = self.is_guarded, True
        lanes = self.lanes(value)
        self.is_guarded = outer
        return lanes

    def compute(self, value: Any) -> list[Any]:
        """Each lane of `value`, from its operands' lanes."""
        kind = type_of(value)

        def each(make: Any, *operands: list[Any]) -> list[Any]:
            return [make(*(lanes[i % len(lanes)] for lanes in operands)) for i in range(kind.lanes)]

        if identity(value) in self.computed:
            return self.computed[identity(value)]
        if isinstance(value, tirx.Var):
            return self.named[identity(value)][1]
        if isinstance(value, ir.TensorLoad):
            buffer, index = self.as_scalars(value.source, value.indices[0])
            return [tirx.BufferLoad(buffer, [place]) for place in self.lanes(index)]
        if isinstance(value, tirx.Broadcast):
            return self.lanes(value.value) * kind.lanes
        if isinstance(value, tirx.Ramp):
            base, stride = self.whole(value.base), self.whole(value.stride)
            return [base + stride * tirx.IntImm(base.ty, i) for i in range(kind.lanes)]
        if isinstance(value, tirx.Shuffle):
            joined = [lane for part in value.vectors for lane in self.lanes(part)]
            return [self.pick(joined, self.whole(index)) for index in value.indices]
        if isinstance(value, tirx.Let):
            bound = self.lanes(value.value)
            names = [tirx.Var(value.var.name, lane.ty) for lane in bound] if len(bound) > 1 else [value.var]
            self.named[identity(value.var)] = value.var, names
            if self.is_guarded:
                return each(tirx.Let, names, bound, self.lanes(value.body))
            self.before += map(tirx.Bind, names, bound)
            return self.lanes(value.body)
        if isinstance(value, tirx.Cast):
            return each(lambda lane: tirx.Cast(kind.element, lane), self.lanes(value.value))
        if isinstance(value, tirx.Select):
            return each(tirx.Select, *map(self.lanes, (value.condition, value.true_value, value.false_value)))
        if isinstance(value, tirx.And | tirx.Or):
            return each(type(value), self.lanes(value.a), self.guarded(value.b))
        if isinstance(value, ir.Call):
            is_choice = op_name(value) == IF_THEN_ELSE
            if kind.lanes == 1 and not is_choice:
                return [self.with_whole_operands(value)]
            operands = [
                (self.guarded if is_choice and i else self.lanes)(arg) for i, arg in enumerate(value.args)
            ]
            return each(lambda *args: call_with(value, list(args), kind.element), *operands)
        if isinstance(value, ir.Tuple):
            return [ir.Tuple(list(map(self.whole, value.fields)))]
        operands = [value.a] if isinstance(value, tirx.Not | tirx.BitwiseNot) else [value.a, value.b]
        return each(type(value), *map(self.lanes, operands))

    def pick(self, lanes: list[Any], index: Any) -> Any:
        if not isinstance(index, tirx.IntImm):
            chosen = lanes[-1]
            for i, lane in enumerate(lanes[:-1]):
                chosen = tirx.Select(tirx.EQ(index, tirx.IntImm(index.ty, i)), lane, chosen)
            return chosen
        if not 0 <= index.value < len(lanes):
            raise refusal(self, f"a shuffle of {len(lanes)} lanes has no lane {index.value}")
        return lanes[index.value]


def _elements(held: Any) -> list[Any]:
    return [held[i] for i in range(int(held.ty.shape[0]))]
