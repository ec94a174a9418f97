"""A loop's parameters and indices in TIR, for any target."""

from collections.abc import Callable, Container
from typing import Any

from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda.codegen.casts import cast
from tirx_cuda.graph.elements import FLOATS, computed_in
from tirx_cuda.plan.index import Atom, Index
from tirx_cuda.plan.loop import Loop
from tirx_cuda.tile.language import Expr, flat_parameter


def index_type(loop: Loop) -> str:
    return "int64" if loop.is_large else "int32"


class Frame:
    """The arguments that `plan/loop.py` lists. `integers` are the parameters, the rows and the width."""

    def __init__(
        self, loop: Loop, buffers: dict[int, Any], scalars: list[Expr], integers: list[Expr]
    ) -> None:
        self.loop, self.index_type, self.buffers, self._scalars = loop, index_type(loop), buffers, scalars
        *parameters, self.rows, self.width = integers
        self.parameters = {f"p{number}": value for number, value in enumerate(parameters)}
        self.parameters["width"] = self.width

    @staticmethod
    def declared(loop: Loop, without: Container[int] = (), prefix: str = "") -> "Frame":
        """As a GPU kernel's parameters, except the buffers that the template does without."""
        buffers = {
            number: flat_parameter(f"{prefix}tensor{number}", buffer.dtype)
            for number, buffer in enumerate(loop.buffers)
            if number not in without
        }
        held = [computed_in(dtype) if dtype in FLOATS else "int64" for dtype in loop.scalars]
        scalars = [_argument(f"{prefix}scalar{number}", dtype) for number, dtype in enumerate(held)]
        names = [*(f"p{number}" for number in range(loop.parameters)), "rows", "width"]
        return Frame(loop, buffers, scalars, [_argument(prefix + name, index_type(loop)) for name in names])

    def scalar(self, number: int) -> Expr:
        dtype, value = self.loop.scalars[number], self._scalars[number]
        return tirx.NE(value, T.int64(0)) if dtype == "bool" else cast(computed_in(dtype), value)

    def floor_divmod(self, value: Expr, by: Expr | int) -> tuple[Expr, Expr]:
        return value // by, value % by

    def index(self, index: Index, variable: Callable[[str], Expr]) -> Expr:
        """`variable` gives any but a parameter."""

        def of(atom: Atom) -> Expr:
            if atom.inner is None:
                name = atom.name
                return (
                    self.parameters[name]
                    if name in self.parameters
                    else cast(self.index_type, variable(name))
                )
            inner = self.index(atom.inner, variable)
            word = f"u{self.index_type}"  # which divides with no corrections
            if atom.name:
                sign, by = atom.name[0], self.parameters[atom.name[1:]]
                if sign == "*" or atom.inner.bounds[0] < 0:
                    return inner * by if sign == "*" else self.floor_divmod(inner, by)[sign == "%"]
                divide = tirx.truncmod if sign == "%" else tirx.truncdiv
                return cast(self.index_type, divide(cast(word, inner), cast(word, by)))
            if atom.inner.bounds[0] < 0:
                quotient = self.floor_divmod(inner, atom.divisor)[0]
                return self.floor_divmod(quotient, atom.extent)[1] if atom.extent else quotient
            quotient = tirx.truncdiv(cast(word, inner), tirx.const(atom.divisor, word))
            return cast(
                self.index_type,
                tirx.truncmod(quotient, tirx.const(atom.extent, word)) if atom.extent else quotient,
            )

        constant = tirx.const(index.constant, self.index_type)
        return sum(
            (of(atom) * tirx.const(factor, self.index_type) for atom, factor in index.terms), start=constant
        )


def _argument(name: str, dtype: str) -> Expr:
    return T.arg(name, getattr(T, dtype)())
