"""The lazy `Tensor`: torch's methods, each written as nodes of a graph."""

from __future__ import annotations

import builtins
import functools
import itertools
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch as pt

from tirx_cuda.devices.arrays import to_numpy
from tirx_cuda.devices.device import TORCH_TYPES, Device
from tirx_cuda.devices.steps import viewing
from tirx_cuda.devices.table import DEVICES, device_for
from tirx_cuda.errors import GraphError, IndexingError
from tirx_cuda.frontends.origin import user_line
from tirx_cuda.frontends.tensor import storage
from tirx_cuda.frontends.tensor.arguments import (
    Number,
    Sizes,
    as_number,
    factor,
    flag,
    integer,
    integers,
    number,
)
from tirx_cuda.frontends.tensor.data import as_torch, layout_over_input
from tirx_cuda.frontends.tensor.promotion import (
    DTypeLike,
    Fixed,
    Value,
    category,
    converted,
    dtype_name,
    dtype_of,
    promote,
    result_type,
)
from tirx_cuda.frontends.tensor.storage import Storage
from tirx_cuda.graph import build
from tirx_cuda.graph.elements import FLOATS, INTEGERS, NARROW, computed_in, itemsize, limits
from tirx_cuda.graph.layout import Layout
from tirx_cuda.graph.node import Node
from tirx_cuda.graph.ops import ACCUMULATORS
from tirx_cuda.graph.sizes import Size
from tirx_cuda.loader import history
from tirx_cuda.plan.plan import Plan

Operand = Any  # a lazy tensor, a number, or data for a tensor
ZERO, ONE = Fixed(0), Fixed(1)
_COMPILED_EXPONENTS = (2, 3, -1, -2, 0.5, -0.5)
_ON_BOOLS = {"add": "or", "mul": "and", "maximum": "or", "minimum": "and"}
Dims = int | Sequence[int] | None
_SORTED_AT_ONCE = 2048  # keys that a block sorts in shared memory
_EPSILONS = {"float32": 2.0**-23, "float64": 2.0**-52}
_HALF, _MINUS_INFINITY = Fixed(0.5), Fixed(-math.inf)


def _function(op: str) -> Callable[[Tensor], Tensor]:
    return lambda self: self._apply(op, self, kind="float")


def _rounding(op: str) -> Callable[[Tensor], Tensor]:
    return lambda self: self._apply(op, self) if self.is_floating_point() else self._new(self._node)


def _binary(
    op: str, kind: Any = "exact", swaps: builtins.bool = False
) -> Callable[[Tensor, Operand], Tensor]:
    def method(self: Tensor, other: Operand) -> Tensor:
        is_bool = self._dtype == "bool" and self._common(other) == "bool"
        name = _ON_BOOLS.get(op, op) if is_bool else op
        return self._apply(name, *((other, self) if swaps else (self, other)), kind=kind)

    return method


def _scaling(method: Callable[[Tensor, Operand], Tensor]) -> Callable[[Tensor, Operand], Tensor]:
    """For an op that takes a number in float32, and must take a tensor with no dimensions so too."""

    def scaling(self: Tensor, other: Operand) -> Tensor:
        other = other if isinstance(other, Fixed) or as_number(other) is not None else self._lift(other)
        is_wider = isinstance(other, Tensor) and other._dtype != self._dtype
        return (
            self._in_float32(method, other) if is_wider and self._is_scaled_by(other) else method(self, other)
        )

    return scaling


def _logical(op: str) -> Callable[[Tensor, Operand], Tensor]:
    return lambda self, other: self._new(
        build.elementwise(op, self._as(self, "bool"), self._as(other, "bool"))
    )


def _swapped(name: str) -> Callable[[Tensor, Operand], Tensor]:
    return lambda self, other: getattr(self._beside(other), name)(self)


def _in_place(name: str) -> Callable[[Tensor, Operand], Tensor]:
    def method(self: Tensor, other: Operand) -> Tensor:
        result = getattr(self, name)(other)
        if category(result._dtype) > category(self._dtype):
            raise GraphError(f"a {result._dtype} result cannot be written to a {self._dtype} tensor")
        return self.set(result)

    return method


class Ranked(NamedTuple):
    values: Any
    indices: Any


class Tensor:
    """A lazy tensor with torch's names, broadcasting and results. Nothing runs until it is read."""

    __slots__ = ("_layout", "_seen", "_storage")
    __array_ufunc__ = None  # so that NumPy leaves `array + tensor` to us

    _layout: Layout  # over the storage's elements
    _seen: tuple[Node, Node] | None  # a value of the storage, and this view of it
    _storage: Storage

    def __init__(self, data: Any, device: str | None = None, *, arch: str | None = None) -> None:
        """`data` is a torch tensor or a NumPy array, whose memory it shares, or what `torch.tensor` takes.

        device: "interpreter", "cpu", "emulator" or "cuda". By default, where the data is.
        arch: what to build for. By default the GPU present, or else sm_90a.
        """
        if isinstance(data, Tensor):
            arch = arch or data._device.named_arch
            device, data = device or data.device, data.torch()
        history.refuse_recording(storage.NAME)
        memory = as_torch(data)
        chosen = device_for(memory.device if device is None else device, arch)
        is_moved = memory.device != chosen.memory
        memory = chosen.copy(memory) if is_moved else memory
        held = self._storage = storage.holding(memory, chosen, history.tracked([data]))
        if isinstance(data, pt.Tensor | np.ndarray) and not is_moved:
            is_array = isinstance(data, np.ndarray)
            start = data.ctypes.data if isinstance(data, np.ndarray) else data.data_ptr()
            held.is_shared = not memory.numel() or memory.data_ptr() == start
            held.is_writable = held.is_shared and (not is_array or data.flags.writeable)  # type: ignore[union-attr]
            held.owner = data if isinstance(data, pt.Tensor) else None
        self._layout, self._seen = layout_over_input(memory), None

    @classmethod
    def _of(cls, held: Storage, layout: Layout | None = None) -> Tensor:
        tensor = object.__new__(cls)
        tensor._storage, tensor._layout, tensor._seen = held, layout or Layout.dense(held.node.shape), None
        return tensor

    def _new(self, node: Node) -> Tensor:
        """A tensor that shares nothing with any other."""
        return self._of(Storage(storage.separate(node), self._device))

    def _holding(self, node: Node) -> Tensor:
        """For an op's own use, so it may be another tensor's memory."""
        return self._of(Storage(node, self._device))

    @property
    def _device(self) -> Device:
        return self._storage.device

    @property
    def _node(self) -> Node:
        """Its value now."""
        base = self._storage.read()
        if self._seen is None or self._seen[0] is not base:
            self._seen = base, build.view(base, self._layout)
        return self._seen[1]

    @property
    def _dtype(self) -> str:
        return self._storage.dtype

    @property
    def shape(self) -> pt.Size:
        shape = self._layout.shape  # torch's own would fix a symbolic size
        return shape if Size in map(type, shape) else pt.Size(shape)  # type: ignore[return-value]

    @property
    def dtype(self) -> pt.dtype:
        return TORCH_TYPES[self._dtype]

    @property
    def device(self) -> str:
        return str(self._device)

    @property
    def ndim(self) -> int:
        return len(self._layout.shape)

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self._length(dim)

    def numel(self) -> int:
        return self._layout.size

    def is_floating_point(self) -> bool:
        return self._dtype in FLOATS

    def realize(self, *others: Tensor, fuse: bool = True) -> Tensor:
        """Compute it, and `others` in the same plan. With `fuse=False` each op is a launch of its own."""
        storage.realise(storages_of([self, *others]), flag("fuse", fuse))
        return self

    def plan(self, *others: Tensor, fuse: bool = True) -> Plan:
        """What `realize` would run."""
        return storage.prepare(storages_of([self, *others]), flag("fuse", fuse))[1].plan

    def torch(self) -> pt.Tensor:
        """Its values, in its own memory. If they come of a tensor that requires grad, `backward()` raises."""
        values = self._shared()
        return history.computed(storage.NAME, values, history.tracked(self._storage.node.origin.tracked))

    def _values(self) -> pt.Tensor:
        """To read, and not to keep."""
        return viewing(self.realize()._storage.node.data, self._layout)

    def _shared(self) -> pt.Tensor:
        values = self._values()
        self._storage.share()
        return values

    def numpy(self) -> np.ndarray[Any, Any]:
        """As `torch`, but copied from a GPU. Narrow floats have the dtypes of ml_dtypes."""
        array = to_numpy(self._shared().cpu())
        array.flags.writeable = self._storage.is_writable
        return array

    def item(self) -> Any:
        if self.numel() != 1:
            raise GraphError(f"a tensor of shape {list(self.shape)} is not one number")
        return self._values().item()

    def tolist(self) -> Any:
        return self._values().tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._shared().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._values().__dlpack_device__()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __len__(self) -> int:
        if not self.ndim:
            raise GraphError("a tensor with no dimensions has no length")
        return self._layout.shape[0]

    def __repr__(self) -> str:
        state = "" if self._storage.is_realised else ", pending"
        return f"<Tensor {self._dtype}{list(self.shape)} on {self.device}{state}>"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(type(self), arch=self._device.named_arch), (self._shared(), self.device)

    def _length(self, dim: Any) -> int:
        if not self.ndim:
            raise IndexingError(f"a tensor of shape [] has no dimension {dim!r}")
        return self._layout.shape[self._axis(dim)]

    def _axis(self, dim: Any, extra: int = 0) -> int:
        rank = max(self.ndim + extra, 1)
        if isinstance(dim, bool) or not isinstance(dim, numbers.Integral) or not -rank <= int(dim) < rank:
            raise IndexingError(f"a tensor of shape {list(self.shape)} has no dimension {dim!r}")
        return int(dim) % rank

    # Casts, and elementwise ops in general

    def to(self, dtype: DTypeLike) -> Tensor:
        """Cast to a dtype."""
        if str(dtype).partition(":")[0] in DEVICES:
            raise GraphError(f"to() takes a dtype; to change device, use tc.Tensor(tensor, {str(dtype)!r})")
        name = dtype_name(dtype)
        return self if name == self._dtype else self._new(build.cast(self._node, name))

    def _in(self, dtype: DTypeLike | None) -> Tensor:
        """For a `dtype=` that may be left out."""
        return self if dtype is None else self.to(dtype)

    def _widened(self) -> Tensor:
        """In the type that torch's own kernels work in."""
        return self.to(computed_in(self._dtype) if self.is_floating_point() else "float32")

    @property
    def _is_on_host(self) -> bool:
        return self._device.name in ("cpu", "interpreter")

    def _lift(self, value: Operand) -> Tensor:
        """As a tensor on this one's device."""
        if not isinstance(value, Tensor):
            return type(self)(value, self.device, arch=self._device.named_arch)
        if value._device is not self._device and value._device.place != self._device.place:
            ours, theirs = (f"{x.device} ({x._device.arch})" for x in (self, value))
            raise GraphError(f"one tensor is on {ours} and another on {theirs}")
        return value

    def _operand(self, value: Operand) -> Value:
        if isinstance(value, Fixed):
            return value
        number = None if isinstance(value, Tensor) else as_number(value)
        return self._lift(value)._node if number is None else number

    def _as(self, value: Operand, dtype: str) -> Node:
        return converted(self._operand(value), dtype)

    def _common(self, *others: Operand) -> str:
        return result_type([self._node, *map(self._operand, others)])

    def _beside(self, other: Operand) -> Tensor:
        """A number or data as a tensor of the dtype that it has together with this one."""
        return self._holding(self._as(other, self._common(other)))

    def _apply(
        self, op: str, *values: Operand, kind: Literal["exact", "arithmetic", "float"] = "exact"
    ) -> Tensor:
        """Promote and broadcast. Beside narrow floats, arithmetic uses a number as eager's kernels do.

        That is in float32, except that the CPU's round it before they add or subtract.
        """
        operands = [self._operand(value) for value in values]
        dtype = result_type(operands)
        dtype = "float32" if kind == "float" and dtype not in FLOATS else dtype
        is_rounded = kind == "exact" or (op in ("add", "sub") and self._is_on_host)
        held = dtype if is_rounded else computed_in(dtype)
        nodes = [converted(x, dtype if isinstance(x, Node) else held) for x in operands]
        return self._new(build.elementwise(op, *nodes))

    def _select(self, if_true: Operand, if_false: Operand) -> Tensor:
        operands = [self._operand(if_true), self._operand(if_false)]
        dtype = result_type(operands)
        return self._new(build.elementwise("where", self._node, *(converted(x, dtype) for x in operands)))

    def _checked(self, is_valid: Tensor, fallback: int, problem: str, is_index: bool = False) -> Tensor:
        """Itself, but a run raises an error if it is not valid everywhere."""
        operands = (is_valid._node, self._node, build.const(fallback, self._dtype))
        return self._new(build.elementwise("check", *operands, attrs=(is_index, f"{user_line()}: {problem}")))

    # Elementwise maths

    exp, exp2, expm1 = _function("exp"), _function("exp2"), _function("expm1")
    log, log2, log10, log1p = _function("log"), _function("log2"), _function("log10"), _function("log1p")
    sin, cos, tan = _function("sin"), _function("cos"), _function("tan")
    asin, acos, atan = _function("asin"), _function("acos"), _function("atan")
    sinh, cosh, tanh = _function("sinh"), _function("cosh"), _function("tanh")
    sqrt, rsqrt, erf, sigmoid = _function("sqrt"), _function("rsqrt"), _function("erf"), _function("sigmoid")
    floor, ceil, trunc = _rounding("floor"), _rounding("ceil"), _rounding("trunc")

    __add__ = __radd__ = _binary("add", "arithmetic")
    __sub__ = _binary("sub", "arithmetic")
    mul = __mul__ = _scaling(_binary("mul", "arithmetic"))
    __rmul__ = _binary("mul", "arithmetic")
    true_divide = __truediv__ = _scaling(_binary("div", "float"))
    __rsub__, __rtruediv__ = _binary("sub", "arithmetic", swaps=True), _binary("div", "float", swaps=True)
    maximum, minimum, atan2 = _binary("maximum"), _binary("minimum"), _binary("atan2", "float")

    eq = __eq__ = _binary("eq")  # type: ignore[assignment]
    ne = __ne__ = _binary("ne")  # type: ignore[assignment]
    lt = __lt__ = _binary("lt")
    le = __le__ = _binary("le")
    gt = __gt__ = _binary("lt", swaps=True)
    ge = __ge__ = _binary("le", swaps=True)
    __hash__ = object.__hash__

    bitwise_and = __and__ = __rand__ = _binary("and")
    bitwise_or = __or__ = __ror__ = _binary("or")
    bitwise_xor = __xor__ = __rxor__ = _binary("xor")
    bitwise_left_shift = __lshift__ = _binary("shift_left")
    bitwise_right_shift = __rshift__ = _binary("shift_right")
    __rlshift__, __rrshift__ = _binary("shift_left", swaps=True), _binary("shift_right", swaps=True)
    logical_and, logical_or, logical_xor = _logical("and"), _logical("or"), _logical("xor")
    __rfloordiv__, __rmod__, __rpow__ = _swapped("floor_divide"), _swapped("remainder"), _swapped("pow")

    def add(self, other: Operand, *, alpha: float = 1) -> Tensor:
        return self + other if number("alpha", alpha) == 1 else self._scaled("add", other, alpha)

    def sub(self, other: Operand, *, alpha: float = 1) -> Tensor:
        return self - other if number("alpha", alpha) == 1 else self._scaled("sub", other, alpha)

    def _scaled(self, op: str, other: Operand, alpha: float) -> Tensor:
        """Adds or subtracts `alpha * other`, and rounds a narrow float once."""
        dtype = self._common(other)
        operands = (self, other, factor("alpha", alpha, dtype))
        held = [
            computed_in(dtype) if as_number(x) is not None and not self._is_on_host else dtype
            for x in operands
        ]
        a, b, scale = (
            self._holding(self._as(*pair)).to(computed_in(dtype)) for pair in zip(operands, held, strict=True)
        )
        return (a + b * scale if op == "add" else a - b * scale).to(dtype)

    def round(self, *, decimals: int = 0) -> Tensor:
        """Halves go to the even neighbour."""
        if not integer(decimals):
            return _rounding("round")(self)
        if not self.is_floating_point():
            raise GraphError(f"rounding to decimals needs floats, not {self._dtype}")
        wide, scale = self._widened(), 10.0 ** abs(decimals)
        rounded = (wide * scale).round() / scale if decimals > 0 else (wide / scale).round() * scale
        return rounded.to(self._dtype)

    def neg(self) -> Tensor:
        return self._apply("neg", self)

    def abs(self) -> Tensor:
        return self._apply("abs", self)

    def bitwise_not(self) -> Tensor:
        return self._apply("not", self)

    __neg__, __abs__, __invert__ = neg, abs, bitwise_not

    def __pos__(self) -> Tensor:
        return self

    def logical_not(self) -> Tensor:
        return ~self.to("bool")

    def reciprocal(self) -> Tensor:
        return self._apply("div", ONE, self, kind="float")

    def square(self) -> Tensor:
        return self.pow(2)

    def sign(self) -> Tensor:
        """Of NaN it is 0, as in torch."""
        above, below = (self > ZERO).to(self._dtype), (self < ZERO).to(self._dtype)
        return above if self._dtype == "bool" else above - below

    def isnan(self) -> Tensor:
        return self.ne(self)

    def isinf(self) -> Tensor:
        return self._widened().abs().eq(Fixed(math.inf))

    def isfinite(self) -> Tensor:
        return self._widened().abs() < Fixed(math.inf)

    def where(self, condition: Operand, other: Operand) -> Tensor:
        """This where `condition` holds, and `other` elsewhere."""
        return self._lift(condition)._select(self, other)

    def masked_fill(self, mask: Operand, value: Operand) -> Tensor:
        return self._new(
            build.elementwise("where", self._lift(mask)._node, self._as(value, self._dtype), self._node)
        )

    def clamp(self, min: Operand = None, max: Operand = None) -> Tensor:
        if min is None and max is None:
            raise GraphError("clamp needs a min or a max")
        raised = self if min is None else self.maximum(min)
        return raised if max is None else raised.minimum(max)

    clip = clamp

    def clamp_min(self, min: Operand) -> Tensor:
        return self.maximum(min)

    def clamp_max(self, max: Operand) -> Tensor:
        return self.minimum(max)

    def pow(self, exponent: Operand) -> Tensor:
        """A few small exponents are compiled in, as products and roots."""
        dtype, value = self._common(exponent), self._operand(exponent)
        known = None if isinstance(value, Node) else value.value if isinstance(value, Fixed) else value
        if dtype not in FLOATS and (known is None or known < 0):
            raise GraphError(
                "an integer's exponent must be a number that is not negative; cast it to a float"
            )
        if known in (0, 1):
            ones = build.full(self._layout.shape, build.const(1, dtype))
            return self._new(self._as(self, dtype) if known else ones)
        x = self.to(dtype) if known == 2 else self.to(dtype).to(computed_in(dtype))
        if known is None or (dtype in FLOATS and known not in _COMPILED_EXPONENTS):
            wide = self._new(self._as(exponent, dtype))
            return self._apply("pow", x, wide.to(x._dtype)).to(dtype)
        if known in (0.5, -0.5):
            return (x.sqrt() if known > 0 else x.rsqrt()).to(dtype)
        power = x
        for bit in f"{int(builtins.abs(known)):b}"[1:]:  # by repeated squaring
            power = power * power * x if bit == "1" else power * power
        return (power.reciprocal() if known < 0 else power).to(dtype)

    __pow__ = pow

    def div(self, other: Operand, *, rounding_mode: Literal["trunc", "floor"] | None = None) -> Tensor:
        if rounding_mode not in (None, "trunc", "floor"):
            raise GraphError(f"rounding_mode is None, 'trunc' or 'floor', not {rounding_mode!r}")
        if rounding_mode != "trunc":
            return self.floor_divide(other) if rounding_mode else self / other
        if self._is_scaled_by(other):
            return self._in_float32(lambda a, b: (a / b).trunc(), other)
        is_float = self._common(other) in FLOATS
        return (self / other).trunc() if is_float else self._apply("quotient", *self._division(other))

    def fmod(self, other: Operand) -> Tensor:
        return self._apply("fmod", *self._division(other))

    def remainder(self, other: Operand) -> Tensor:
        """It has the divisor's sign."""
        a, b = self._division(other)
        rest = a._apply("fmod", a, b)
        return _signs_differ(rest, b)._select(rest + b, rest)

    def floor_divide(self, other: Operand) -> Tensor:
        if self._is_scaled_by(other):
            return self._in_float32(Tensor.floor_divide, other)
        a, b = self._division(other)
        if not a.is_floating_point():
            return a._apply("quotient", a, b) - _signs_differ(a._apply("fmod", a, b), b).to(a._dtype)
        dtype, a, b = a._dtype, a._widened(), b._widened()
        rest = a._apply("fmod", a, b)  # exact, so the quotient below is within rounding of a whole number
        quotient = ((a - rest) / b - _signs_differ(rest, b).to(a._dtype)).round()
        return b.eq(ZERO)._select(a / b, quotient).to(dtype)

    __mod__, __floordiv__ = remainder, floor_divide

    def _is_scaled_by(self, other: Operand) -> builtins.bool:
        """Whether this is a narrow float and that a scalar, which eager does not round to scale by."""
        is_scalar = isinstance(other, Fixed) or not getattr(other, "shape", isinstance(other, list | tuple))
        return self._dtype in NARROW and is_scalar and self._common(other) == self._dtype

    def _in_float32(self, method: Callable[[Any, Any], Any], other: Operand) -> Tensor:
        return method(self._widened(), self._holding(self._as(other, "float32"))).to(self._dtype)  # type: ignore[no-any-return]

    def _division(self, other: Operand) -> tuple[Tensor, Tensor]:
        """Both in their common dtype, with an integer divisor checked."""
        b = self._beside(other)
        a = self.to(b._dtype)
        if a.is_floating_point():
            return a, b
        if isinstance(other, int) and converted(other, a._dtype).data == 0:
            raise GraphError("integer division by zero")
        return a, b._checked(b.ne(ZERO), 1, "integer division by zero")

    # Views, which share their tensor's storage as in torch, and joining tensors

    def _view(self, layout: Layout) -> Tensor:
        return self._of(self._storage, layout)

    def _axes(self, dims: Sizes) -> list[int]:
        axes = [self._axis(dim) for dim in (dims if isinstance(dims, Sequence) else [dims])]
        if len(set(axes)) != len(axes):
            raise GraphError(f"{list(axes)} names a dimension twice")
        return axes if self.ndim else []

    def reshape(self, *shape: Sizes) -> Tensor:
        sizes = integers(*shape, least=-1)
        known = math.prod(size for size in sizes if size != -1)
        if sizes.count(-1) == 1 and known:
            sizes = tuple(self.numel() // known if size == -1 else size for size in sizes)
        if -1 in sizes or math.prod(sizes) != self.numel():
            raise GraphError(f"cannot reshape {list(self.shape)} to {list(integers(*shape))}")
        layout = self._layout.reshape(sizes)
        return self._view(layout) if layout else self._new(build.reshape(self._node, sizes))

    def view(self, *shape: Any) -> Tensor:
        """A reshape that must share memory. Given a dtype of the same width, a copy of the same bits."""
        if len(shape) == 1 and isinstance(shape[0], pt.dtype | str):
            dtype = dtype_name(shape[0])
            return self if dtype == self._dtype else self._new(build.make("bitcast", self._node, attrs=dtype))
        if (reshaped := self.reshape(*shape))._storage is not self._storage:
            raise GraphError(f"no view of this {list(self.shape)} tensor has that shape; use reshape")
        return reshaped

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Tensor:
        start, end, shape = self._axis(start_dim), self._axis(end_dim) + 1, self._layout.shape
        if start >= end:
            raise GraphError("flatten's start_dim comes after its end_dim")
        return self.reshape(*shape[:start], math.prod(shape[start:end]), *shape[end:])

    def unflatten(self, dim: int, sizes: Sequence[int]) -> Tensor:
        axis = self._axis(dim)
        return self.reshape(*self.shape[:axis], *integers(sizes), *self.shape[axis + 1 :])

    def unsqueeze(self, dim: int) -> Tensor:
        axis = self._axis(dim, extra=1)
        return self.reshape((*self.shape[:axis], 1, *self.shape[axis:]))

    def squeeze(self, dim: Sizes | None = None) -> Tensor:
        axes = range(self.ndim) if dim is None else self._axes(dim)
        return self.reshape([size for axis, size in enumerate(self.shape) if size != 1 or axis not in axes])

    def permute(self, *dims: Sizes) -> Tensor:
        axes = self._axes(integers(*dims))
        if len(axes) != self.ndim:
            raise GraphError(f"permute needs all {self.ndim} dimensions, not {list(integers(*dims))}")
        return self._view(self._layout.permute(axes))

    def transpose(self, dim0: int, dim1: int) -> Tensor:
        a, b = self._axis(dim0), self._axis(dim1)
        return self.permute([{a: b, b: a}.get(axis, axis) for axis in range(self.ndim)])

    def movedim(self, source: Sizes, destination: Sizes) -> Tensor:
        moved, places = self._axes(source), self._axes(destination)
        if len(moved) != len(places):
            raise GraphError(f"movedim needs one destination for each of {moved}, not {places}")
        axes = [axis for axis in range(self.ndim) if axis not in moved]
        for place, axis in sorted(zip(places, moved, strict=True)):
            axes.insert(place, axis)
        return self.permute(axes)

    @property
    def T(self) -> Tensor:
        return self.permute(range(self.ndim)[::-1])

    @property
    def mT(self) -> Tensor:
        return self.transpose(-1, -2)

    def t(self) -> Tensor:
        if self.ndim > 2:
            raise GraphError(f"t() takes at most 2 dimensions, not {self.ndim}")
        return self.T

    def expand(self, *sizes: Sizes) -> Tensor:
        wanted = integers(*sizes, least=-1)
        own = (-1,) * (len(wanted) - self.ndim) + self._layout.shape
        shape = tuple(size if to == -1 else to for to, size in zip(wanted, own, strict=False))
        if (
            len(wanted) < self.ndim
            or -1 in shape
            or any(n not in (to, 1, -1) for to, n in zip(shape, own, strict=True))
        ):
            raise GraphError(f"cannot expand {list(self.shape)} to {list(wanted)}")
        return self._view(self._layout.expand(shape))

    broadcast_to = expand

    def expand_as(self, other: Any) -> Tensor:
        if not hasattr(other, "shape"):
            raise GraphError(f"expand_as takes a tensor, not {type(other).__name__}")
        return self.expand(other.shape)

    def narrow(self, dim: int, start: int, length: int) -> Tensor:
        axis, (start, length) = self._axis(dim), integers(start, length)
        size = self._layout.shape[axis] if self.ndim else -1
        start += size * (start < 0)
        if not 0 <= start <= start + length <= size:
            raise IndexingError(
                f"dimension {dim} of {list(self.shape)} has no {length} elements from {start} on"
            )
        return self._view(self._layout.slice(axis, start, length))

    def select(self, dim: int, index: int) -> Tensor:
        size = self._layout.shape[self._axis(dim)] if self.ndim else 0
        if not -size <= integer(index) < size:
            raise IndexingError(f"index {index} is outside dimension {dim} of {list(self.shape)}")
        return self.narrow(dim, index, 1).squeeze(dim)

    def split(self, split_size: Sizes, dim: int = 0) -> tuple[Tensor, ...]:
        size = self._length(dim)
        if isinstance(split_size, Sequence):
            sizes = integers(split_size, least=0)
        else:
            each = integer(split_size, least=min(size, 1))
            sizes = tuple(min(each, size - start) for start in range(0, size or 1, each or 1))
        if sum(sizes) != size:
            raise GraphError(f"sizes {list(sizes)} do not add up to dimension {dim} of {list(self.shape)}")
        return tuple(map(functools.partial(self.narrow, dim), itertools.accumulate(sizes, initial=0), sizes))

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
        each = -(-self._length(dim) // integer(chunks, least=1))
        return self.split(each or [0] * chunks, dim)

    def unbind(self, dim: int = 0) -> tuple[Tensor, ...]:
        return tuple(self.select(dim, index) for index in range(self._length(dim)))

    def contiguous(self) -> Tensor:
        return self if self._layout.is_dense else self.clone()

    def clone(self) -> Tensor:
        return self._new(self._node)

    def flip(self, *dims: Sizes) -> Tensor:
        base, layout = build.viewed(self._node)
        for axis in self._axes(integers(*dims)):
            layout = layout.slice(axis, layout.shape[axis] - 1, layout.shape[axis], -1)
        return self._new(build.view(base, layout))

    def repeat(self, *repeats: Sizes) -> Tensor:
        counts = integers(*repeats, least=0)
        if len(counts) < self.ndim:
            raise GraphError(f"repeat needs a count for each of {self.ndim} dimensions")
        pairs = list(zip(counts, (1,) * (len(counts) - self.ndim) + self._layout.shape, strict=True))
        tiled = self.reshape([n for _, size in pairs for n in (1, size)]).expand(
            [n for pair in pairs for n in pair]
        )
        return tiled.clone().reshape([count * size for count, size in pairs])

    def repeat_interleave(self, repeats: int, dim: int | None = None) -> Tensor:
        x, axis = (self.flatten(), 0) if dim is None else (self, self._axis(dim))
        repeats = integer(repeats, least=0)
        wide = x.unsqueeze(axis + 1).expand(*x.shape[: axis + 1], repeats, *x.shape[axis + 1 :])
        return wide.clone().flatten(axis, axis + 1)

    @classmethod
    def cat(cls, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
        if not storages_of(tensors) or min(x.ndim for x in tensors) == 0:
            raise GraphError("cat takes a list of tensors, each with at least one dimension")
        dtype = functools.reduce(promote, (x._dtype for x in tensors))
        first, *rest = [x for x in tensors if x.shape != (0,)] or tensors  # torch ignores those
        return first._new(build.cat([first._as(x, dtype) for x in (first, *rest)], first._axis(dim)))

    @classmethod
    def stack(cls, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
        storages_of(tensors)
        return cls.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)

    def pad(self, pad: Sequence[int], mode: str = "constant", value: Operand = None) -> Tensor:
        """As `torch.nn.functional.pad`: margins before and after, from the last dimension back."""
        margins = integers(pad)
        if mode != "constant" or len(margins) % 2 or len(margins) > 2 * self.ndim:
            raise GraphError(
                "pad takes two margins for each of the last dimensions, and only mode='constant'"
            )
        x, filler = self.clone(), self._as(Fixed(0) if value is None else value, self._dtype)
        if filler.size != 1:
            raise GraphError(f"pad's value must be one number, not a tensor of shape {list(filler.shape)}")
        for axis, before, after in zip(range(self.ndim)[::-1], margins[::2], margins[1::2], strict=False):
            padded = self._new(build.pad(x._node, axis, max(before, 0), max(after, 0), filler))
            x = padded.narrow(axis, max(-before, 0), x.shape[axis] + before + after)
        return x

    def tril(self, diagonal: int = 0) -> Tensor:
        return self._diagonals().le(integer(diagonal))._select(self, self._beside(Fixed(False)))

    def triu(self, diagonal: int = 0) -> Tensor:
        return self._diagonals().ge(integer(diagonal))._select(self, self._beside(Fixed(False)))

    def _diagonals(self) -> Tensor:
        if self.ndim < 2:
            raise GraphError(f"a tensor of shape {list(self.shape)} has no diagonal")
        rows, columns = (self._new(build.arange(size)) for size in self.shape[-2:])
        return columns - rows.unsqueeze(1)

    def _positions(self, axis: int) -> Tensor:
        """Each element's index along an axis."""
        counted = self._new(build.arange(self.shape[axis]))
        return counted.reshape(self.shape[axis], *[1] * (self.ndim - axis - 1)).expand(self.shape)

    # Indexing, and writing in place. An index that comes from a tensor is checked when the plan runs.

    __iadd__, __isub__, __imul__ = _in_place("add"), _in_place("sub"), _in_place("mul")
    __itruediv__, __ifloordiv__ = _in_place("true_divide"), _in_place("floor_divide")
    __imod__, __ipow__ = _in_place("remainder"), _in_place("pow")
    __iand__, __ior__, __ixor__ = _in_place("bitwise_and"), _in_place("bitwise_or"), _in_place("bitwise_xor")
    __ilshift__, __irshift__ = _in_place("bitwise_left_shift"), _in_place("bitwise_right_shift")

    def set(self, value: Operand) -> Tensor:
        """Overwrite it, casting and broadcasting as `copy_` does in torch.

        Its views see the new values, and tensors already made from it keep the old. Its memory changes
        when it, or anything made from it since, is realised.
        """
        if not (
            isinstance(value, Tensor) and (value._storage, value._layout) == (self._storage, self._layout)
        ):
            self._storage.update("set", self._fitted(value, self.shape)._node, attrs=self._layout)
        return self

    copy_ = set

    def _fitted(self, value: Operand, shape: Sequence[int]) -> Tensor:
        node = self._as(value, self._dtype)
        extra = max(len(node.shape) - len(shape), 0)
        return self._holding(node).squeeze(list(range(extra))).expand(shape)

    def __iter__(self) -> Iterator[Tensor]:
        return (self.select(0, index) for index in range(len(self)))

    def __getitem__(self, key: Any) -> Tensor:
        x, indices, first = self._indexed(key)
        if not indices:
            return x
        found = x._gather([x._index(index, axis, wraps=True) for axis, index in enumerate(indices)])
        rank = found.ndim - (x.ndim - len(indices))
        return found.permute(*range(rank, rank + first), *range(rank), *range(rank + first, found.ndim))

    def __setitem__(self, key: Any, value: Operand) -> None:
        if _is_data(key) and self._lift(key)._dtype == "bool":
            mask = self._lift(key)
            mask = mask.reshape(*mask.shape, *[1] * (self.ndim - mask.ndim))
            self.set(self.masked_fill(mask, self._fitted(value, ())))
        else:
            self._put(key, value, adds=False)

    def index_put(self, indices: Sequence[Operand], values: Operand, accumulate: bool = False) -> Tensor:
        """With `accumulate` false, an element that is named twice gets either value."""
        if not isinstance(indices, Sequence):
            raise GraphError(f"indices must be a tuple of tensors, not {type(indices).__name__}")
        adds = flag("accumulate", accumulate)
        return self._edited(adds, lambda x: x._put(tuple(indices), values, adds))

    def index_select(self, dim: int, index: Operand) -> Tensor:
        x = self.movedim(dim, 0) if self.ndim else self.reshape(1)
        found = x._gather([x._index(self._vector(index), 0)]).movedim(0, dim)
        return found if self.ndim else found.reshape(())

    def gather(self, dim: int, index: Operand) -> Tensor:
        index = self._lift(index)
        x, places = self._places(dim, index)
        return x._gather(
            [p if a != self._axis(dim) else x._index(p, a) for a, p in enumerate(places)]
        ).reshape(index.shape)

    def scatter(self, dim: int, index: Operand, src: Operand) -> Tensor:
        return self._edited(False, lambda x: x._scatter_along(dim, index, src, False))

    def scatter_add(self, dim: int, index: Operand, src: Operand) -> Tensor:
        return self._edited(True, lambda x: x._scatter_along(dim, index, src, True))

    def index_copy_(self, dim: int, index: Operand, source: Operand) -> Tensor:
        """`self[..., index, ...] = source`, with no negative indices."""
        self._scatter_slices(dim, index, source, False)
        return self

    def index_copy(self, dim: int, index: Operand, source: Operand) -> Tensor:
        return self.clone().index_copy_(dim, index, source)

    def index_add(self, dim: int, index: Operand, source: Operand, *, alpha: Number = 1) -> Tensor:
        source = source if factor("alpha", alpha, self._dtype) == 1 else self._lift(source) * alpha
        return self._edited(True, lambda x: x._scatter_slices(dim, index, source, True))

    def _indexed(self, key: Any) -> tuple[Tensor, list[Tensor], int]:
        """The view that a key's integers and slices give, with the axes that its tensors index moved first.

        Also those tensors, and how many of the view's other axes come before theirs in the result.
        """
        parts = list(key) if isinstance(key, tuple) else [key]
        dots = [at for at, part in enumerate(parts) if part is Ellipsis]
        spare = self.ndim - sum(part is not None and part is not Ellipsis for part in parts)
        if spare < 0 or len(dots) > 1:
            raise IndexingError(f"too many indices for a tensor of shape {list(self.shape)}")
        if dots:
            parts[dots[0] : dots[0] + 1] = [slice(None)] * spare
        x, axis, indices = self._view(self._layout), 0, {}
        for part in parts:
            if isinstance(part, numbers.Integral) and not isinstance(part, bool):
                x = x.select(axis, int(part))
                continue
            if part is None:
                x = x.unsqueeze(axis)
            elif (
                isinstance(part, slice)
                and part.start is part.step is None
                and isinstance(part.stop, Size | None)
            ):
                x = x if part.stop is None else x.narrow(axis, 0, min(integer(part.stop, 0), x.shape[axis]))
            elif isinstance(part, slice):
                start, stop = (None if n is None else integer(n) for n in (part.start, part.stop))
                step = 1 if part.step is None else integer(part.step, least=1)
                chosen = range(x.shape[axis])[start:stop:step]
                x = x._view(x._layout.slice(axis, chosen.start, len(chosen), step))
            else:
                indices[axis] = self._lift(part)
            axis += 1
        axes = list(indices)
        are_neighbours = axes and axes[-1] - axes[0] == len(axes) - 1
        moved = x.permute([*axes, *(a for a in range(x.ndim) if a not in indices)])
        return moved, list(indices.values()), axes[0] if are_neighbours else 0

    def _index(self, index: Tensor, axis: int, wraps: bool = False, invalid: int = 0) -> Tensor:
        """As int64, and known to lie within an axis; where it does not, it is `invalid`."""
        size = self.shape[axis]
        if index.numel() and (index._dtype not in INTEGERS or index._dtype == "uint8"):
            why = "; a mask would make the shape depend on the data, so use where" * (index._dtype == "bool")
            raise IndexingError(f"an index must be a signed integer, not {index._dtype}{why}")
        if index.numel() and not size:
            raise IndexingError(f"cannot index an empty dimension of {list(self.shape)}")
        index = index.to("int64")
        if wraps:
            index = (index < ZERO)._select(index + size, index)
        is_valid = (index >= ZERO) & (index < size)
        where = "its dimension" if isinstance(size, Size) else f"a dimension of size {size}"
        return index._checked(is_valid, invalid, f"an index is outside {where}", True)

    def _gather(self, indices: Sequence[Tensor]) -> Tensor:
        """Valid indices of the first axes."""
        shape = build.broadcast_shapes(*(index._layout.shape for index in indices))
        return self._new(build.make("gather", self._node, *(index.expand(shape)._node for index in indices)))

    def _scatter(self, indices: Sequence[Tensor], value: Operand, adds: bool) -> None:
        shape = build.broadcast_shapes(*(index._layout.shape for index in indices))
        if self._layout.overlaps:
            raise GraphError("cannot write a view whose elements overlap")
        nodes = [
            self._fitted(value, (*shape, *self.shape[len(indices) :])),
            *(i.expand(shape) for i in indices),
        ]
        self._storage.update("scatter", *(x._node for x in nodes), attrs=(self._layout, adds))

    def _put(self, key: Any, value: Operand, adds: bool) -> None:
        x, indices, first = self._indexed(key)
        if not indices:
            x.set(x + value if adds else value)
            return
        shape, rest = build.broadcast_shapes(*(i._layout.shape for i in indices)), x.shape[len(indices) :]
        given = self._fitted(value, (*rest[:first], *shape, *rest[first:]))
        moved = given.permute(
            [*range(first, first + len(shape)), *range(first), *range(first + len(shape), given.ndim)]
        )
        x._scatter([x._index(index, axis, True, -1) for axis, index in enumerate(indices)], moved, adds)

    def _edited(self, adds: bool, edit: Callable[[Tensor], None]) -> Tensor:
        """A copy, changed. Additions are made in a type that a GPU can add atomically."""
        dtype = computed_in(self._dtype)
        copy = self.to(self._dtype if not adds else dtype if dtype in ACCUMULATORS else "int64").clone()
        edit(copy)
        return copy.to(self._dtype)

    def _vector(self, index: Operand) -> Tensor:
        if (vector := self._lift(index)).ndim > 1:
            raise IndexingError(f"the index must have at most one dimension, not shape {list(vector.shape)}")
        return vector.reshape(vector.numel())

    def _places(self, dim: int, index: Tensor) -> tuple[Tensor, list[Tensor]]:
        """For `gather` and `scatter`: this with at least one axis, and an index for each of them."""
        x, index = (t if t.ndim else t.reshape(1) for t in (self, index))
        axis = self._axis(dim)
        if index.numel() == 0:
            index = index.reshape([0] * x.ndim)
        if index.ndim != x.ndim or any(index.shape[a] > x.shape[a] for a in range(x.ndim) if a != axis):
            raise IndexingError(
                f"an index of shape {list(index.shape)} does not fit shape {list(self.shape)}"
            )
        return x, [index if a == axis else index._positions(a) for a in range(x.ndim)]

    def _scatter_along(self, dim: int, index: Operand, src: Operand, adds: bool) -> None:
        x, places = self._places(dim, self._lift(index))
        if as_number(src) is None and (src := self._lift(src)).ndim == x.ndim:
            src = src[tuple(map(slice, places[0].shape))]
        if places[0].numel():
            x._scatter(
                [p if a != self._axis(dim) else x._index(p, a, False, -1) for a, p in enumerate(places)],
                src,
                adds,
            )

    def _scatter_slices(self, dim: int, index: Operand, source: Operand, adds: bool) -> None:
        x, source = (t.movedim(dim, 0) if t.ndim else t.reshape(1) for t in (self, self._lift(source)))
        x._scatter([x._index(self._vector(index), 0, False, -1)], source, adds)

    # Reductions, scans and sorting. Narrow floats accumulate in float32, and integers add up in int64.

    def _reduced(self, dim: Dims) -> list[int]:
        return (self._axes(dim) if dim is not None else []) or list(range(self.ndim))

    def _accumulator(self) -> Tensor:
        dtype = computed_in(self._dtype)
        return self.to(dtype if dtype in ACCUMULATORS else "int32" if itemsize(dtype) < 4 else "int64")

    def _reduce(self, op: str, dim: Dims, keepdim: bool) -> Tensor:
        axes, x = self._reduced(dim), self._accumulator()
        kept = [axis for axis in range(self.ndim) if axis not in axes]
        outer, length = tuple(self.shape[a] for a in kept), math.prod(self.shape[a] for a in axes)
        axes.sort(key=lambda axis: -x._layout.strides[axis])
        rows = build.reshape(x.permute([*kept, *axes])._node, (*outer, length))
        if length > 1:
            node = build.make(op, rows)
        elif length == 0 and op in ("max", "min"):
            raise GraphError(f"cannot take the {op} of an empty dimension of {list(self.shape)}")
        elif length == 0:
            node = build.full(outer, build.const(op == "prod", x._dtype))
        else:
            node = build.reshape(rows, outer)
        result = self._new(node).to(self._dtype)
        if not flag("keepdim", keepdim):
            return result
        return result.reshape([1 if axis in axes else size for axis, size in enumerate(self.shape)])

    def _summand(self, dtype: DTypeLike | None) -> Tensor:
        return self.to("int64") if dtype is None and not self.is_floating_point() else self._in(dtype)

    def sum(self, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeLike | None = None) -> Tensor:
        return self._summand(dtype)._reduce("sum", dim, keepdim)

    def prod(self, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeLike | None = None) -> Tensor:
        return self._summand(dtype)._reduce("prod", dim, keepdim)

    def amax(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return self._reduce("max", dim, keepdim)

    def amin(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return self._reduce("min", dim, keepdim)

    def any(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        """As in torch, an empty list of dimensions reduces none, and uint8 stays uint8."""
        found = self.to("bool").to("int32")
        if not isinstance(dim, Sequence) or dim:
            found = found._reduce("max" if self.numel() else "sum", dim, keepdim)
        return found.to("uint8" if self._dtype == "uint8" else "bool")

    def all(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        found = ~self.logical_not().any(dim, keepdim)
        return found.to("uint8") if self._dtype == "uint8" else found

    def _floats(self, function: str) -> Tensor:
        if not self.is_floating_point():
            raise GraphError(f"{function} needs floats, not {self._dtype}")
        return self._widened()

    def _count(self, dim: Dims) -> int:
        return math.prod(self.shape[axis] for axis in self._reduced(dim))

    def mean(self, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeLike | None = None) -> Tensor:
        x = self._in(dtype)
        return (x._floats("mean").sum(dim, keepdim) / self._count(dim)).to(x._dtype)

    def var(
        self,
        dim: Dims = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Tensor:
        x = self._floats("var")
        lost = flag("unbiased", unbiased) if correction is None else number("correction", correction)
        freedom = max(self._count(dim) - (int(lost) if lost in (0, 1) else lost), 0)  # a float fixes a size
        return ((x - x.mean(dim, True)).square().sum(dim, keepdim) / freedom).to(self._dtype)

    def std(
        self,
        dim: Dims = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Tensor:
        return self._floats("std").var(dim, unbiased, keepdim, correction=correction).sqrt().to(self._dtype)

    def logsumexp(self, dim: Dims, keepdim: bool = False) -> Tensor:
        x = self._widened()
        top = x.amax(dim, True) if self._count(dim) else x.sum(dim, True)
        top = top.masked_fill(top.isinf(), ZERO)
        total = (x - top).exp().sum(dim, True).log() + top
        total = total if flag("keepdim", keepdim) else total.squeeze(self._reduced(dim))
        return total.to(self._dtype) if self.is_floating_point() else total

    def argmax(self, dim: int | None = None, keepdim: bool = False) -> Tensor:
        """The first of equal values, and a NaN before any number."""
        return self._first("max", dim, keepdim)

    def argmin(self, dim: int | None = None, keepdim: bool = False) -> Tensor:
        return self._first("min", dim, keepdim)

    def _first(self, op: str, dim: int | None, keepdim: bool) -> Tensor:
        if dim is None or not self.ndim:
            place = self.flatten()._first(op, 0 if dim is None else self._axis(dim), False)
            return place.reshape([1] * self.ndim) if flag("keepdim", keepdim) else place
        x, axis = self._accumulator(), self._axis(dim)
        is_best = x.eq(x._reduce(op, axis, True)) | x.isnan()
        dtype = "int32" if self.shape[axis] < 2**31 else "int64"
        places = self._positions(axis).to(dtype).where(is_best, Fixed(limits(dtype)[1]))
        return places.amin(axis, keepdim).to("int64")

    def max(self, dim: Any = None, keepdim: bool = False) -> Any:
        """Of everything; along a dimension, as (values, indices); or elementwise with another tensor."""
        if dim is None or isinstance(dim, Tensor | pt.Tensor | np.ndarray):
            return self.amax() if dim is None else self.maximum(dim)
        return Ranked(self.amax(dim, keepdim), self.argmax(dim, keepdim))

    def min(self, dim: Any = None, keepdim: bool = False) -> Any:
        if dim is None or isinstance(dim, Tensor | pt.Tensor | np.ndarray):
            return self.amin() if dim is None else self.minimum(dim)
        return Ranked(self.amin(dim, keepdim), self.argmin(dim, keepdim))

    def cumsum(self, dim: int, *, dtype: DTypeLike | None = None) -> Tensor:
        return self._summand(dtype)._running("cumsum", dim)

    def cumprod(self, dim: int, *, dtype: DTypeLike | None = None) -> Tensor:
        return self._summand(dtype)._running("cumprod", dim)

    def _running(self, op: str, dim: int) -> Tensor:
        if not self.numel() or not self._axes(dim):
            return self.clone()
        return self._accumulator().movedim(dim, -1)._scan(op).movedim(-1, dim).to(self._dtype).contiguous()

    def _scan(self, op: str) -> Tensor:
        return self._new(build.make(op, self._node))

    def argsort(self, dim: int = -1, descending: bool = False, stable: bool = False) -> Tensor:
        return self.sort(dim, descending).indices  # type: ignore[no-any-return]

    def sort(self, dim: int = -1, descending: bool = False, stable: bool = False) -> Ranked:
        """Always stable. NaN is larger than any number."""
        return self.topk(self._length(dim) if self.ndim else 1, dim, flag("descending", descending))

    def topk(self, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Ranked:
        """Always sorted, with the first of equal values first."""
        x = self.movedim(dim, -1) if self._axes(dim) else self.reshape(1)
        if not 0 <= integer(k) <= x.shape[-1]:
            raise IndexingError(f"dimension {dim} of {list(self.shape)} has no {k} elements")
        keys = ~x._keys() if flag("largest", largest) else x._keys()
        indices = keys._smallest(k) if x.numel() else keys.narrow(-1, 0, k).to("int64")
        found = (x._taken(indices), indices)
        return Ranked(*(t.movedim(-1, dim).contiguous() if self.ndim else t.reshape(()) for t in found))

    def _keys(self) -> Tensor:
        """Signed integers in the order of the values."""
        x = self._accumulator()
        if x._dtype == "uint64":
            return x.view("int64") ^ Fixed(-(2**63))
        if not x.is_floating_point():
            return x
        bits = x.view(f"int{8 * itemsize(x._dtype)}")
        highest = Fixed(limits(bits._dtype)[1])
        return x.isnan()._select(highest, (bits < ZERO)._select(-(bits & highest), bits))

    def _smallest(self, k: int) -> Tensor:
        """The places of the `k` smallest keys. In a long row, each part first finds its own."""
        *outer, length = self.shape
        if length <= _SORTED_AT_ONCE or not 0 < k <= _SORTED_AT_ONCE // 4:
            return self._scan("argsort").narrow(-1, 0, k)
        padded = self.pad((0, -length % _SORTED_AT_ONCE), value=Fixed(limits(self._dtype)[1]))
        parts = padded.reshape(*outer, -1, _SORTED_AT_ONCE)
        best = parts._smallest(k)
        places = (best + best._positions(best.ndim - 2) * _SORTED_AT_ONCE).flatten(-2)
        return places._taken(parts._taken(best).flatten(-2)._smallest(k))

    def _taken(self, indices: Tensor) -> Tensor:
        """Along the last axis, at indices known to be valid."""
        return self._gather([*map(indices._positions, range(self.ndim - 1)), indices])

    # Products, norms and activations, named as in `torch.nn.functional`. Each rounds its result once.

    def matmul(self, other: Operand, *, out_dtype: DTypeLike | None = None) -> Tensor:
        """As `torch.matmul`. Sums are float32 for narrow floats and int32 for int8, until `out_dtype`."""
        other = self._lift(other)
        both_fp8 = all(x.is_floating_point() and itemsize(x._dtype) == 1 for x in (self, other))
        if (self._dtype != other._dtype and not both_fp8) or self._dtype == "bool":
            raise GraphError(f"matmul needs numbers of one dtype, not {self._dtype} and {other._dtype}")
        a, b = self[None] if self.ndim == 1 else self, other[:, None] if other.ndim == 1 else other
        if min(a.ndim, b.ndim) == 0 or a.shape[-1] != b.shape[-2]:
            raise GraphError(f"cannot multiply shapes {list(self.shape)} and {list(other.shape)}")
        (m, k), n = a.shape[-2:], b.shape[-1]
        batch = build.broadcast_shapes(a._layout.shape[:-2], b._layout.shape[:-2])
        # Products that share B are the rows of one, which reads it once.
        b = b.reshape(*[1] * (len(batch) + 2 - b.ndim), *b.shape)
        apart = max((axis + 1 for axis in range(len(batch)) if b.shape[axis] != 1), default=0)
        count, rows = math.prod(batch[:apart]), math.prod(batch[apart:]) * m
        left = build.reshape(a.expand(*batch, m, k)._node, (count, rows, k))
        right = build.reshape(b.expand(*batch[:apart], *b.shape[apart:])._node, (count, k, n))
        product = _product(left, right, self._dtype if out_dtype is None else dtype_name(out_dtype))
        return self._new(product).reshape((*batch, *[m] * (self.ndim > 1), *[n] * (other.ndim > 1)))

    __matmul__ = mm = bmm = matmul

    def __rmatmul__(self, other: Operand) -> Tensor:
        return self._lift(other).matmul(self)

    def _scaled_product(self, other: Tensor, *scales: Tensor | None) -> Tensor:
        """As `kernels.gemm` has it before rounding."""
        sums = self.matmul(other, out_dtype="float32" if self.is_floating_point() else "int32")
        for scale in scales:
            sums = sums if scale is None else sums.to("float32") * scale.to("float32")
        return sums

    def linear(self, weight: Operand, bias: Operand = None) -> Tensor:
        weight = self._lift(weight).t()
        if bias is None:
            return self.matmul(weight)
        sums = self.matmul(weight, out_dtype=computed_in(self._dtype))
        return (sums + self._lift(bias).to(sums._dtype)).to(self._dtype)

    def embedding(self, weight: Operand) -> Tensor:
        """The rows of `weight` that this tensor's integers name."""
        table = self._lift(weight)
        if not table.ndim:
            raise GraphError("an embedding's weight needs a dimension to index")
        return table._gather([table._index(self, 0)])

    def softmax(self, dim: int, dtype: DTypeLike | None = None) -> Tensor:
        x = self._in(dtype)
        if not x.numel():
            return x.clone()
        powers = x._shifted(dim, "softmax").exp()
        return (powers * powers.sum(dim, True).reciprocal()).to(x._dtype)

    def log_softmax(self, dim: int, dtype: DTypeLike | None = None) -> Tensor:
        x = self._in(dtype)
        if not x.numel():
            return x.clone()
        shifted = x._shifted(dim, "log_softmax")
        return (shifted - shifted.exp().sum(dim, True).log()).to(x._dtype)

    def _shifted(self, dim: int, function: str) -> Tensor:
        x = self._floats(function)
        return x - x.amax(self._axis(dim), True)

    def rms_norm(
        self, normalized_shape: int | Sequence[int], weight: Operand = None, eps: float | None = None
    ) -> Tensor:
        x, dims = self._floats("rms_norm"), self._last_axes(normalized_shape)
        eps = _EPSILONS[x._dtype] if eps is None else eps
        return self._affine(x * (x.square().mean(dims, True) + eps).rsqrt(), weight, None)

    def layer_norm(
        self,
        normalized_shape: int | Sequence[int],
        weight: Operand = None,
        bias: Operand = None,
        eps: float = 1e-5,
    ) -> Tensor:
        x, dims = self._floats("layer_norm"), self._last_axes(normalized_shape)
        centred = x - x.mean(dims, True)
        return self._affine(centred * (centred.square().mean(dims, True) + eps).rsqrt(), weight, bias)

    def _last_axes(self, shape: int | Sequence[int]) -> list[int]:
        sizes = integers(shape)
        if not sizes or self._layout.shape[-len(sizes) :] != sizes:
            raise GraphError(f"shape {list(self.shape)} does not end in {list(sizes)}")
        return list(range(-len(sizes), 0))

    def _affine(self, x: Tensor, weight: Operand, bias: Operand) -> Tensor:
        x = x if weight is None else x * self._lift(weight).to(x._dtype)
        return (x if bias is None else x + self._lift(bias).to(x._dtype)).to(self._dtype)

    def relu(self) -> Tensor:
        return self.maximum(ZERO)

    def leaky_relu(self, negative_slope: float = 0.01) -> Tensor:
        return self.where(self > ZERO, self * negative_slope)

    def silu(self) -> Tensor:
        x = self._floats("silu")
        return (x * x.sigmoid()).to(self._dtype)

    def gelu(self, approximate: str = "none") -> Tensor:
        x = self._floats("gelu")
        if approximate not in ("none", "tanh"):
            raise GraphError(f"approximate is 'none' or 'tanh', not {approximate!r}")
        if approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel
            scale = 2 * math.sqrt(2 / math.pi)
            return (x * (x * (x * x * Fixed(0.044715 * scale) + Fixed(scale))).sigmoid()).to(self._dtype)
        return (x * _HALF * ((x * Fixed(math.sqrt(0.5))).erf() + ONE)).to(self._dtype)

    def hardswish(self) -> Tensor:
        x = self._floats("hardswish")
        return (x * (x + Fixed(3)).clamp(ZERO, Fixed(6)) / Fixed(6)).to(self._dtype)

    def softplus(self, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
        x = self._floats("softplus")
        return x.where(x * beta > threshold, (x * beta).exp().log1p() / beta).to(self._dtype)

    def scaled_dot_product_attention(
        self,
        key: Operand,
        value: Operand,
        attn_mask: Operand = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        """This tensor is the query. A query that `attn_mask` leaves no key gives zeros."""
        key, value = self._lift(key), self._lift(value)
        is_causal, enable_gqa = flag("is_causal", is_causal), flag("enable_gqa", enable_gqa)
        if number("dropout_p", dropout_p):
            raise GraphError("dropout is for training; pass dropout_p=0, or call eval() on the module")
        if min(self.ndim, key.ndim, value.ndim) < 2 + enable_gqa or not self.is_floating_point():
            raise GraphError(
                "attention takes floats of shape [..., length, head_dim], with heads before for GQA"
            )
        if is_causal and attn_mask is not None:
            raise GraphError("attention takes is_causal or attn_mask, not both")

        def masked(scores: Tensor) -> Tensor:
            if is_causal:
                return scores.where(scores._diagonals() <= ZERO, _MINUS_INFINITY)
            if attn_mask is None:
                return scores
            mask = self._lift(attn_mask)
            return (
                scores.where(mask, _MINUS_INFINITY)
                if mask._dtype == "bool"
                else scores + mask.to(scores._dtype)
            )

        return self._attended(key, value, scale, enable_gqa, masked, attn_mask is not None)

    def _attended(
        self,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        enable_gqa: bool,
        rewrite: Callable[[Tensor], Tensor],
        may_hide_all: bool,
    ) -> Tensor:
        def product(a: Tensor, b: Tensor, dtype: str) -> Tensor:
            if not enable_gqa or a.shape[-3] == b.shape[-3]:
                return a.matmul(b, out_dtype=dtype)
            if not b.shape[-3] or a.shape[-3] % b.shape[-3]:
                raise GraphError(f"{a.shape[-3]} query heads are not a multiple of {b.shape[-3]} key heads")
            return a.unflatten(-3, (b.shape[-3], -1)).matmul(b.unsqueeze(-3), out_dtype=dtype).flatten(-4, -3)

        scale = (self.shape[-1] or 1) ** -0.5 if scale is None else scale
        scores = rewrite(product(self, key.mT, computed_in(self._dtype)) * scale)
        weights = scores.softmax(-1)
        if may_hide_all and scores.numel():
            weights = weights.masked_fill(scores.amax(-1, True).eq(_MINUS_INFINITY), ZERO)
        return product(weights.to(self._dtype), value, self._dtype)

    # Tensors made from nothing, and casts by name

    @classmethod
    def full(
        cls,
        size: Sequence[int],
        fill_value: Number,
        *,
        dtype: DTypeLike | None = None,
        device: str = "cpu",
        arch: str | None = None,
    ) -> Tensor:
        value = number("fill_value", fill_value)
        filler = converted(value, dtype_of(value) if dtype is None else dtype_name(dtype))
        return cls._of(Storage(build.full(integers(size, least=0), filler), device_for(device, arch)))

    @classmethod
    def zeros(
        cls, *size: Sizes, dtype: DTypeLike | None = None, device: str = "cpu", arch: str | None = None
    ) -> Tensor:
        return cls.full(integers(*size), 0.0, dtype=dtype, device=device, arch=arch)

    @classmethod
    def ones(
        cls, *size: Sizes, dtype: DTypeLike | None = None, device: str = "cpu", arch: str | None = None
    ) -> Tensor:
        return cls.full(integers(*size), 1.0, dtype=dtype, device=device, arch=arch)

    @classmethod
    def arange(
        cls,
        start: builtins.float,
        end: builtins.float | None = None,
        step: builtins.float = 1,
        *,
        dtype: DTypeLike | None = None,
        device: str = "cpu",
        arch: str | None = None,
    ) -> Tensor:
        start, end = (0, start) if end is None else (start, end)
        given = start, end, step = number("start", start), number("end", end), number("step", step)
        if not all(map(math.isfinite, given)) or not step or (end - start) * step < 0:
            raise GraphError(f"cannot count from {start!r} to {end!r} in steps of {step!r}")
        is_whole = all(isinstance(x, int) for x in given)
        count = int(-((start - end) // step)) if is_whole else math.ceil((end - start) / step)
        x = cls._of(Storage(build.arange(count), device_for(device, arch)))
        x = x if is_whole else x.double()
        x = (x if step == 1 else x * step) + start
        return x.float() if dtype is None and not is_whole else x._in(dtype)

    def type_as(self, other: Any) -> Tensor:
        if not hasattr(other, "dtype"):
            raise GraphError(f"type_as takes a tensor, not {type(other).__name__}")
        return self.to(other.dtype)

    def double(self) -> Tensor:
        return self.to("float64")

    def half(self) -> Tensor:
        return self.to("float16")

    def bfloat16(self) -> Tensor:
        return self.to("bfloat16")

    def long(self) -> Tensor:
        return self.to("int64")

    # These hide the built-in types from annotations, so they come last.

    def float(self) -> Tensor:
        return self.to("float32")

    def int(self) -> Tensor:
        return self.to("int32")

    def bool(self) -> Tensor:
        return self.to("bool")


def storages_of(tensors: Sequence[Any]) -> list[Storage]:
    if not isinstance(tensors, Sequence):
        raise GraphError(f"expected a list of tensors, not {type(tensors).__name__}")
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise GraphError(f"expected a tc.Tensor, not {type(tensor).__name__}")
    return [tensor._storage for tensor in tensors]


def _signs_differ(rest: Tensor, divisor: Tensor) -> Tensor:
    return rest.ne(ZERO) & (rest < ZERO).ne(divisor < ZERO)


def _is_data(key: Any) -> bool:
    return hasattr(key, "shape") or isinstance(key, list)


def _product(a: Node, b: Node, dtype: str) -> Node:
    sums = "int32" if a.dtype == "int8" else computed_in(a.dtype)
    if a.shape[-1] == 0:
        return build.full((*a.shape[:2], b.shape[2]), build.const(0, dtype))
    narrow = [_before_widening(x) for x in (a, b)]
    # The products of halves are exact in float32, so tensor cores can serve.
    if narrow[0].dtype == narrow[1].dtype:
        a, b = narrow
    is_direct = dtype in FLOATS and computed_in(dtype) == sums and itemsize(dtype) > 1
    return build.cast(build.make("matmul", a, b, attrs=dtype if is_direct else sums), dtype)


def _before_widening(node: Node) -> Node:
    base, layout = build.viewed(node)
    if base.op == "cast" and base.dtype == "float32" and base.inputs[0].dtype in ("float16", "bfloat16"):
        return build.view(base.inputs[0], layout)
    return node


def realize(*tensors: Tensor, fuse: bool = True) -> None:
    """Compute several tensors in one plan, so that they share work."""
    if storages_of(tensors):
        tensors[0].realize(*tensors[1:], fuse=fuse)
