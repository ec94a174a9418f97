"""What becomes of one of attention's scores, as a function that the kernel calls."""

from tvm.tirx.script import builder as T

from tirx_cuda.codegen.cuda import CudaArithmetic
from tirx_cuda.codegen.frame import Frame
from tirx_cuda.codegen.scope import Scope
from tirx_cuda.plan.loop import OF_A_SCORE, Loop
from tirx_cuda.tile.language import Expr, assign
from tirx_cuda.tile.strips import Strip


class _Returning(Scope):
    def _is_only_stored(self, number: int) -> bool:
        return False  # nothing is stored, so no store rounds


class ScalarFunction:
    """From a loop of `lower_scores`. Making one declares that loop's parameters."""

    def __init__(self, loop: Loop, name: str) -> None:
        self._loop, self._frame = loop, Frame.declared(loop, [0], prefix=f"{name}_")

    def __call__(self, score: Expr, *place: Expr) -> Expr:
        scope = _Returning(
            self._frame, CudaArithmetic(self._loop), Strip.single(), dict(zip(OF_A_SCORE, place, strict=True))
        )
        for number, step in enumerate(self._loop.steps):
            if step.op == "accum":
                scope.held[number] = scope.allocate(number)
                assign(scope.value(number), score)
        scope.compute(list(range(len(self._loop.steps))))
        return T.Cast("float32", scope.value(self._loop.stores[0].value))
