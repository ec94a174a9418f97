"""`Tile`: a matrix in the registers of a block's warps. Each operation on one emits its code at once."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import tvm_ffi
from tvm import ir, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from tirx_cuda.dtypes import BY_TVM_NAME
from tirx_cuda.errors import OperandError
from tirx_cuda.intrinsics.halves import pack_bf16x2, pack_f16x2
from tirx_cuda.tile.block import Block
from tirx_cuda.tile.language import Expr, assign, constant, keep, registers, repeated, variable
from tirx_cuda.tile.layouts import SINGLE, Axis, Digit, layout_for
from tirx_cuda.tile.reduction import Reduction
from tirx_cuda.tile.tracing import encloses, scopes, static, static_shape
from tirx_cuda.tvm_compat.nodes import dtype_of
from tirx_cuda.tvm_compat.parsing.objects import KernelObject, KernelValue, first_of
from tirx_cuda.tvm_compat.parsing.values import is_computed
from tirx_cuda.tvm_compat.script import as_own_statement, is_loop

HALVES = {"float16": pack_f16x2, "bfloat16": pack_bf16x2}

_SPARE_REGISTERS = 16  # that any kernel needs beside a tile


def _operator(function: Callable[..., Any], swaps: bool = False) -> Callable[[Tile, Any], Tile]:
    return lambda self, other: _elementwise(function, *((other, self) if swaps else (self, other)))


def _in_place(function: Callable[..., Any]) -> Callable[[Tile, Any], Tile]:
    return lambda self, other: _elementwise(function, self, other, into=self)


class Tile(KernelValue):
    """It is a variable: assigning to its name, or `assign`, stores into its registers.

    An axis of length 1 broadcasts, as in NumPy. `zeros`, `full`, `load` and every operation make one.
    """

    __hash__ = object.__hash__

    def __init__(self, rows: Axis, columns: Axis, dtype: str) -> None:
        if dtype not in BY_TVM_NAME:
            raise OperandError(f"a tile's dtype is a name such as 'float32', not {dtype!r}")
        self.block, self.rows, self.columns, self.dtype = Block.computing(), rows, columns, dtype
        self.is_packed = (
            dtype in HALVES and columns.vector % 2 == 0
        )  # two to a word, as tensor cores take them
        self.own_shape, self._scopes = (rows.own, columns.own), scopes()
        self.readers: list[Any] = []  # products in flight
        self.writes: list[Any] = []  # the loops in which it has been written
        words = rows.own * columns.own * max(BY_TVM_NAME[dtype].bits // 32, 1) >> self.is_packed
        if words > self.block.registers - _SPARE_REGISTERS:
            raise OperandError(
                f"{self!r} takes {words} registers of each thread, which has {self.block.registers} in all; "
                "take a smaller tile, or more warps"
            )
        self._allocate()
        self.writes += filter(is_loop, self._scopes)

    def _allocate(self) -> None:
        shape = self.rows.own, self.columns.own >> self.is_packed
        self.held = registers("tile", shape, "uint32" if self.is_packed else self.dtype)

    def __repr__(self) -> str:
        return f"a tile of {self.dtype}{list(self.shape)}"

    def __bool__(self) -> bool:
        raise OperandError("a tile is neither true nor false; choose between elements with tile.where")

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.size, self.columns.size

    # One thread's elements

    @property
    def own(self) -> Any:
        """This thread's elements, as a local buffer of `own_shape`."""
        if self.is_packed:
            raise OperandError(f"{self!r} holds its elements in pairs; take those of .to('float32')")
        self.check_use(writes=True)
        return self.held

    def row(self, i: Expr) -> Expr:
        """The row of `own[i, j]`."""
        return self.rows.offset(i) + self.rows.start(self.block)

    def column(self, j: Expr) -> Expr:
        return self.columns.offset(j) + self.columns.start(self.block)

    @contextmanager
    def each(self) -> Iterator[tuple[Expr, Expr]]:
        with repeated(self.rows.own) as i, repeated(self.columns.own) as j:
            yield i, j

    def element(self, i: Expr, j: Expr) -> Expr:
        """Of a tile that has been `read`, for one that it broadcasts to."""
        i, j = i if self.rows.own > 1 else 0, j if self.columns.own > 1 else 0
        if not self.is_packed:
            return self.held[i, j]
        word = self.held[i, j // 2]
        return T.reinterpret(self.dtype, T.Cast("uint16", T.Select(j % 2 == 0, word, word >> T.uint32(16))))

    def set(self, element: Callable[[Expr, Expr], Expr]) -> None:
        """Give each of its own places a value, rounded to its type."""
        with repeated(self.rows.own) as i, repeated(self.columns.own >> self.is_packed) as j:
            self.put(i, j, [element(i, 2 * j + n) for n in range(2)] if self.is_packed else [element(i, j)])

    def put(self, i: Expr, j: Expr, values: list[Expr]) -> None:
        """Fill one of its registers."""
        if self.is_packed and dtype_of(values[0]) == "float32":
            word = T.reinterpret("uint32", HALVES[self.dtype](*values))
        elif self.is_packed:
            low, high = (T.Cast("uint32", T.reinterpret("uint16", converted(self.dtype, x))) for x in values)
            word = low | high << T.uint32(16)
        else:
            word = converted(self.dtype, values[0])
        assign(self.held[i, j], word)

    # As a variable

    def check_use(self, writes: bool) -> None:
        if not encloses(self._scopes, here := scopes()):
            raise OperandError(
                f"{self!r} was made in a loop or a branch that has ended; make it earlier, and assign() it"
            )
        if writes and self.readers:
            raise OperandError(f"a product in flight is reading {self!r}; wait for that first")
        self.writes += filter(is_loop, here if writes else ())

    def read(self) -> Tile:
        """Its values, in registers that may be its own."""
        self.check_use(writes=False)
        return self

    def copy(self) -> Tile:
        return self.to(self.dtype)

    def is_like(self, value: Any) -> bool:
        if isinstance(value, Tile):
            return (value.rows, value.columns, value.dtype) == (self.rows, self.columns, self.dtype)
        return _holds(self.dtype, value)

    def assign(self, value: Any) -> None:
        """Store a number, or a tile that broadcasts to its shape."""
        apply(lambda x: x, _typed(value, self.dtype), into=self)

    @contextmanager
    def writing(self) -> Iterator[Tile]:
        """Gives registers to fill with its new values."""
        self.check_use(writes=True)
        yield self

    def name(self, name: str) -> Any:
        if hasattr(self, "held"):
            IRBuilder.name(name, self.held)
        return super().name(name)

    @classmethod
    def lift(cls, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def call(*values: Any) -> Any:
            return function(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

        return apply(call, *args, *kwargs.values())

    # Elementwise

    __add__, __radd__, __iadd__ = (
        _operator(operator.add),
        _operator(operator.add, True),
        _in_place(operator.add),
    )
    __sub__, __rsub__, __isub__ = (
        _operator(operator.sub),
        _operator(operator.sub, True),
        _in_place(operator.sub),
    )
    __mul__, __rmul__, __imul__ = (
        _operator(operator.mul),
        _operator(operator.mul, True),
        _in_place(operator.mul),
    )
    __truediv__, __rtruediv__ = _operator(operator.truediv), _operator(operator.truediv, True)
    __floordiv__, __rfloordiv__ = _operator(operator.floordiv), _operator(operator.floordiv, True)
    __mod__, __rmod__ = _operator(operator.mod), _operator(operator.mod, True)
    __and__, __or__, __xor__ = _operator(operator.and_), _operator(operator.or_), _operator(operator.xor)
    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__
    __lshift__, __rshift__ = _operator(operator.lshift), _operator(operator.rshift)
    __itruediv__, __ifloordiv__ = _in_place(operator.truediv), _in_place(operator.floordiv)
    __imod__, __iand__, __ior__ = _in_place(operator.mod), _in_place(operator.and_), _in_place(operator.or_)
    __ixor__, __ilshift__, __irshift__ = (
        _in_place(f) for f in (operator.xor, operator.lshift, operator.rshift)
    )
    __lt__, __le__, __gt__ = _operator(operator.lt), _operator(operator.le), _operator(operator.gt)
    __ge__, __eq__, __ne__ = _operator(operator.ge), _operator(operator.eq), _operator(operator.ne)  # type: ignore[assignment]

    def __neg__(self) -> Tile:
        return _elementwise(operator.neg, self)

    def __invert__(self) -> Tile:
        return _elementwise(tirx.Not if self.dtype == "bool" else operator.invert, self)

    def __abs__(self) -> Tile:
        return _elementwise(T.abs, self)

    def to(self, dtype: str) -> Tile:
        """Converted, and so rounded to nearest even."""
        source = self.read()
        if source is not self and dtype == self.dtype:
            return source
        result = Tile(self.rows, self.columns, dtype)
        result.set(source.element)
        return result

    def row_indices(self, first: Expr = 0) -> Tile:
        """The number of each row, counted from `first`, as a column of int32."""
        return self._indices(Tile(self.rows, SINGLE, "int32"), self.rows, first)

    def column_indices(self, first: Expr = 0) -> Tile:
        return self._indices(Tile(SINGLE, self.columns, "int32"), self.columns, first)

    def _indices(self, result: Tile, axis: Axis, first: Expr) -> Tile:
        start, lanes = _once(first + axis.start(self.block, "warp")), axis.start(self.block, "lane")
        result.set(lambda i, j: _typed(start + (axis.offset(i + j) + lanes), "int32"))
        return result

    def masked(self, columns: Any, other: Any) -> Tile:
        """With `other` in place of all but the first `columns` of each row: a number, or one for each row."""
        limits = apply(lambda count: count - self.column(0), columns, like=(self.rows, SINGLE))
        source, result, other = (
            self.read(),
            Tile(self.rows, self.columns, self.dtype),
            _typed(other, self.dtype),
        )
        # What it compares with is then a constant.
        result.set(
            lambda i, j: T.Select(self.columns.offset(j) < limits.element(i, 0), source.element(i, j), other)
        )
        return result

    def split(self, count: int) -> list[Tile]:
        """Tile `n` has columns `n`, `n + count` and so on: each group as an intrinsic's array takes it."""
        count, digits, taken = static("count", count), list(self.columns.digits), list[Digit]()
        while (left := count // math.prod(digit.count for digit in taken)) > 1 and digits:
            first = digits.pop(0)
            if first.source == "warp" or (first.count % left and left % first.count):
                break
            taken.append(replace(first, count=min(left, first.count)))
            rest = Digit(first.source, first.count // left, count, first.divisor * left)
            digits[:0] = [replace(rest, divisor=1) if first.source == "register" else rest] * (rest.count > 1)
        if math.prod(digit.count for digit in taken) != count:
            raise OperandError(f"columns that are held as {self.columns} cannot be split by {count}")
        source, within = self.read(), Axis(tuple(taken))
        columns = Axis(tuple(replace(digit, stride=digit.stride // count) for digit in digits))

        def element(n: int, i: Expr, j: Expr) -> Expr:
            number, unit, lanes = j * within.own, 1, None
            for digit in taken:
                if digit.source == "register":
                    number, unit = number + n // digit.stride % digit.count * unit, unit * digit.count
                else:
                    lanes = digit
            value = source.element(i, number)
            return _from_lane(value, n // lanes.stride % lanes.count, lanes.count) if lanes else value

        parts = [Tile(self.rows, columns, self.dtype) for _ in range(count)]
        for n, part in enumerate(parts):
            part.set(functools.partial(element, n))
        return parts

    @property
    def T(self) -> Tile:
        """Transposed. Each thread keeps its elements, so it has a layout of its own."""
        source, result = self.read(), Tile(self.columns, self.rows, self.dtype)
        result.set(lambda i, j: source.element(j, i))
        return result

    # Reductions

    def sum(self, axis: int = 1, partial: bool = False) -> Tile:
        """Along an axis, which stays with a length of 1. Halves are added in float32, and give that.

        partial: each thread adds only its own elements, which leaves a few sums for a later call to add.
        """
        return self._reduce("sum", axis, partial)

    def max(self, axis: int = 1, partial: bool = False) -> Tile:
        """As `sum`. It keeps a NaN."""
        return self._reduce("max", axis, partial)

    def min(self, axis: int = 1, partial: bool = False) -> Tile:
        return self._reduce("min", axis, partial)

    def _reduce(self, op: str, axis: int, partial: bool) -> Tile:
        if not isinstance(axis, int | tirx.IntImm) or int(axis) not in (-2, -1, 0, 1):
            raise OperandError(f"a tile's axis is 0 or 1, not {axis}")
        kind, order = BY_TVM_NAME[self.dtype], 1 if int(axis) % 2 else -1
        dtype = self.dtype if kind.bits >= 32 else "float32" if kind.kind == "float" else "int32"
        source, reduction = self.read(), Reduction(op, dtype)
        kept, along = (self.rows, self.columns)[::order]
        spread = along.select("lane", "warp")
        left = Axis.of(*((d.source, d.count, d.divisor) for d in spread)) if partial else SINGLE
        result = Tile(*(kept, left)[::order], dtype)  # type: ignore[call-arg,arg-type]

        def total(i: Expr, j: Expr) -> Expr:
            own = (i, j)[::order][0]
            value = variable("total", converted(dtype, source.element(*(own, 0)[::order])))
            if along.own > 1:
                with repeated(along.own - 1) as n:
                    term = converted(dtype, source.element(*(own, n + 1)[::order]))
                    assign(value, reduction.combine(value, term))
            for digit in along.select("lane") if not partial else ():
                masks = [digit.divisor << bit for bit in range(digit.count.bit_length() - 1)]
                is_first = digit.divisor == 1
                assign(
                    value,
                    reduction.across_warp(value, digit.count)
                    if is_first
                    else reduction.with_lanes(value, masks),
                )
            return value

        result.set(total)
        if not partial and along.select("warp"):
            _across_warps(result, kept, along.select("warp"), reduction)
        return result


def _across_warps(totals: Tile, kept: Axis, digits: list[Digit], reduction: Reduction) -> None:
    block, warps = totals.block, Axis.of(*((d.source, d.count, d.divisor) for d in digits))
    scratch = block.alloc((warps.size, block.teams * kept.size), totals.dtype)

    def place(i: Expr, j: Expr) -> Expr:
        return block.team * kept.size + totals.row(i) + totals.column(j)  # one of which is 0

    with totals.each() as (i, j):
        assign(scratch[warps.start(block), place(i, j)], totals.held[i, j])
    block.barrier()
    totals.set(
        lambda i, j: functools.reduce(reduction.combine, (scratch[w, place(i, j)] for w in range(warps.size)))
    )
    block.barrier()  # before a later trip writes again


def _from_lane(value: Expr, lane: int, width: int) -> Expr:
    dtype = dtype_of(value)
    bits = BY_TVM_NAME[dtype].bits
    word, raw = f"uint{max(bits, 32)}", value if dtype == "bool" else T.reinterpret(f"uint{bits}", value)
    taken = keep(
        "taken", T.call_extern(word, "__shfl_sync", T.uint32(2**32 - 1), T.Cast(word, raw), lane, width)
    )
    return T.Cast(dtype, taken) if dtype == "bool" else T.reinterpret(dtype, T.Cast(f"uint{bits}", taken))


def converted(dtype: str, value: Expr) -> Expr:
    return value if dtype_of(value) == dtype else T.Cast(dtype, value)


def _holds(dtype: str, value: Any) -> bool:
    """Whether it is a scalar that a tile of this type can take as its own."""
    if ir.is_prim_expr(value):
        return bool(dtype_of(value) == dtype)
    kind = BY_TVM_NAME[dtype].kind
    if kind in ("float", "bool") or not isinstance(value, int):
        return isinstance(value, bool if kind == "bool" else int | float) and kind in ("float", "bool")
    low = -(2 ** (BY_TVM_NAME[dtype].bits - 1)) * (kind == "int")
    return bool(low <= value < low + 2 ** BY_TVM_NAME[dtype].bits)


def _typed(value: Any, dtype: str) -> Any:
    """A Python number takes the type of the tile beside it, if that can hold it."""
    if not isinstance(value, int | float):
        return value
    if not _holds(dtype, value):
        return tirx.const(value)
    is_narrow = BY_TVM_NAME[dtype].kind == "float" and BY_TVM_NAME[dtype].bits < 32
    return T.Cast(dtype, constant(value, "float32")) if is_narrow else constant(value, dtype)


def _elementwise(function: Callable[..., Any], *operands: Any, into: Tile | None = None) -> Tile:
    if (found := first_of(Tile, operands)) is None:
        raise OperandError(f"takes at least one tile, not {', '.join(map(str, operands))}")
    return apply(function, *(_typed(x, found.dtype) for x in operands), into=into)  # type: ignore[no-any-return]


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    return [_mapped(function, part) for part in value] if isinstance(value, list | tuple) else function(value)


def _leaves(value: Any) -> list[Any]:
    return [leaf for part in value for leaf in _leaves(part)] if isinstance(value, list | tuple) else [value]


def _common(axes: Sequence[Axis], name: str) -> Axis:
    first, *others = [axis for axis in axes if axis != SINGLE] or [SINGLE]
    for other in (axis for axis in others if axis != first):
        if other.size != first.size:
            raise OperandError(f"tiles of {first.size} and {other.size} {name} do not broadcast")
        raise OperandError(
            f"one tile holds its {name} as {first}, and another as {other}; make them alike with like="
        )
    return first


def _results(function: Callable[..., Any], operands: Any, i: Expr, j: Expr) -> Any:
    """What it gives for one element, with an array of registers as a list."""

    def value(x: Any) -> Any:
        if tirx.is_buffer_var(x):
            return [x[n] for n in range(int(x.ty.shape[0]))]
        x = x.asobject() if isinstance(x, tvm_ffi.ObjectConvertible) else x
        if not isinstance(x, int | float) and not (ir.is_prim_expr(x) and dtype_of(x) in BY_TVM_NAME):
            raise OperandError(f"a function of tiles must give a number for each element, not {x}")
        return x if isinstance(x, ir.Expr) else tirx.const(x)

    elements = _mapped(lambda x: x.element(i, j) if isinstance(x, Tile) else x, operands)
    return _mapped(value, as_own_statement(function, *elements))


def apply(
    function: Callable[..., Any],
    *operands: Any,
    into: Tile | None = None,
    like: Tile | tuple[Axis, Axis] | None = None,
) -> Any:
    """A function of scalars, on each element of tiles that broadcast. Other operands pass as they are.

    Several results give several tiles. `into` takes the one result, rounded to its type. The result also
    broadcasts to the shape of `like`.
    """
    if stray := next(
        (x for x in _leaves(operands) if isinstance(x, KernelObject) and not isinstance(x, Tile)), None
    ):
        raise OperandError(f"{stray!r} is not in registers; take it with tile.load")
    read = functools.cache(lambda tile: tile.read())
    given = _mapped(lambda x: read(x) if isinstance(x, Tile) else _once(x), operands)
    axes = [(x.rows, x.columns) for x in (*_leaves(given), into, like) if isinstance(x, Tile)]
    axes += [like] if isinstance(like, tuple) else []
    rows, columns = _common([a for a, _ in axes], "rows"), _common([b for _, b in axes], "columns")
    if into is not None:
        if (rows, columns) != (into.rows, into.columns):
            raise OperandError(f"{into!r} cannot take a tile of {rows.size} x {columns.size}")
        with into.writing() as written:
            written.set(functools.partial(_results, function, given))
        return into

    with IRBuilder(), T.prim_func():  # only to learn the results' types
        results = _mapped(dtype_of, _results(function, given, T.int32(0), T.int32(0)))
    tiles = _leaves(results := _mapped(lambda dtype: Tile(rows, columns, dtype), results))
    step = 2 if any(tile.is_packed for tile in tiles) else 1
    with repeated(rows.own) as i, repeated(columns.own // step) as j:
        values = [_leaves(_results(function, given, i, j * step + n)) for n in range(step)]
        for tile, own in zip(tiles, zip(*values, strict=True), strict=True):
            for n in range(1 if tile.is_packed else step):
                tile.put(i, j if tile.is_packed else j * step + n, list(own[n:]))
    return results


def _once(value: Any) -> Any:
    """A scalar is computed once, and not for each element."""
    return keep("operand", value) if ir.is_prim_expr(value) and is_computed(value) else value


def full(shape: Sequence[int] | Tile, value: Any, dtype: str = "float32") -> Tile:
    """A tile of one number. Given a tile in place of a shape, it is laid out like that one."""
    axes = (
        (shape.rows, shape.columns)
        if isinstance(shape, Tile)
        else layout_for(Block.computing(), *static_shape(shape))
    )
    result = Tile(*axes, dtype)
    result.assign(value)
    return result


def zeros(shape: Sequence[int] | Tile, dtype: str = "float32") -> Tile:
    return full(shape, 0, dtype)


def where(condition: Any, a: Any, b: Any) -> Tile:
    """`a` where the condition holds, and `b` elsewhere."""

    def choose(holds: Expr, x: Expr, y: Expr) -> Expr:
        dtype = dtype_of(x) if dtype_of(x) == dtype_of(y) else dtype_of(x + y)
        return T.Select(converted("bool", holds), converted(dtype, x), converted(dtype, y))

    dtype = next(
        (x.dtype if isinstance(x, Tile) else dtype_of(x) for x in (a, b) if not isinstance(x, int | float)),
        None,
    )
    dtype = dtype or ("float32" if isinstance(a + b, float) else "int32")
    return apply(choose, _typed(condition, "bool"), _typed(a, dtype), _typed(b, dtype))  # type: ignore[no-any-return]


def _extremum(op: str, a: Expr, b: Expr) -> Expr:
    dtype = dtype_of(a) if dtype_of(a) == dtype_of(b) else dtype_of(a + b)
    return Reduction(op, dtype).combine(converted(dtype, a), converted(dtype, b))


def maximum(a: Any, b: Any) -> Tile:
    """It keeps a NaN, as torch's does."""
    return _elementwise(functools.partial(_extremum, "max"), a, b)


def minimum(a: Any, b: Any) -> Tile:
    return _elementwise(functools.partial(_extremum, "min"), a, b)


def join(parts: Sequence[Tile]) -> Tile:
    """The inverse of `Tile.split`. Each thread holds whole groups of the result's columns."""
    if not parts or not all(isinstance(part, Tile) and parts[0].is_like(part) for part in parts):
        raise OperandError(f"joins tiles of one type and layout, not {parts}")
    first, count, sources = parts[0], len(parts), [part.read() for part in parts]
    digits = [replace(digit, stride=digit.stride * count) for digit in first.columns.digits]
    result = Tile(first.rows, Axis((*Axis.of(("register", count)).digits, *digits)), first.dtype)
    step = 1 + result.is_packed
    with first.each() as (i, j):
        for n in range(0, count, step):
            result.put(i, (j * count + n) // step, [part.element(i, j) for part in sources[n : n + step]])
    return result
