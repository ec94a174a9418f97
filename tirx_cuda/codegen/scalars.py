"""A loop over one element, as a function that a kernel calls on its own values."""

from tirx_cuda.codegen.cuda import CudaArithmetic
from tirx_cuda.codegen.frame import Frame
from tirx_cuda.codegen.scope import Scope
from tirx_cuda.plan.loop import ROW, Loop
from tirx_cuda.tile.language import Expr, assign
from tirx_cuda.tile.strips import Strip


class ScalarFunction:
    """The loop's first buffers stand for its arguments, and the next for its result.

    Making one declares the loop's other parameters.
    """

    def __init__(self, loop: Loop, name: str) -> None:
        self._loop, (self._result,) = loop, loop.stores
        self._frame = Frame.declared(loop, range(self._result.access.buffer + 1), prefix=f"{name}_")

    def __call__(self, *args: Expr) -> Expr:
        scope = Scope(self._frame, CudaArithmetic(self._loop), Strip.single(), {ROW: 0})
        for number, step in enumerate(self._loop.steps):
            if step.op == "load" and step.attr.buffer < len(args):
                scope.held[number] = scope.allocate(number)
                assign(scope.value(number), args[step.attr.buffer])
        scope.compute(list(range(len(self._loop.steps))))
        return scope.value(self._result.value)
