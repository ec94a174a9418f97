"""What is known of a loop's floats before it runs, which saves instructions."""

from collections.abc import Sequence

from tirx_cuda.graph.elements import FLOATS
from tirx_cuda.plan.loop import Step

_PASS_NAN_ON = {
    "add", "sub", "mul", "div", "neg", "abs", "cast", "where", "maximum", "minimum", "sum", "max", "min",
    "sqrt", "rsqrt", "exp", "sigmoid", "tanh", "erf",
}  # fmt: skip


def with_short_nans(steps: Sequence[Step]) -> set[Step]:
    """The steps whose NaNs, and whose operands' NaNs, are bfloat16's: rounding their bits leaves them NaN.

    A processor gives either an operand's NaN or its default one. The scope shortens a scalar's.
    """
    is_short: list[bool] = []
    for step in steps:
        is_source = step.op in ("const", "scalar") or step.dtype == "bfloat16" or step.dtype not in FLOATS
        is_short.append(is_source or (step.op in _PASS_NAN_ON and all(is_short[n] for n in step.args)))
    return {
        step for step, own in zip(steps, is_short, strict=True) if own and all(is_short[n] for n in step.args)
    }


def exponentials_up_to_one(steps: Sequence[Step]) -> set[Step]:
    """Those of a value less its row's greatest, as in softmax."""

    def is_shifted(step: Step) -> bool:
        greatest = steps[step.args[1]] if step.op == "sub" else step
        return step.op == "sub" and greatest.op == "max" and greatest.args == step.args[:1]

    return {step for step in steps if step.op == "exp" and is_shifted(steps[step.args[0]])}
