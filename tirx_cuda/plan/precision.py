"""Which of a loop's steps may be approximate, or be computed in another order."""

from typing import NamedTuple

from tirx_cuda.graph.elements import NARROW
from tirx_cuda.plan.loop import Loop, Step, Store

_SMOOTH = ("add", "sub", "mul", "div", "neg", "sum", "exp", "sigmoid")  # a small error stays small


class Softmax(NamedTuple):
    """The steps of `total = sum(powers)`, where `powers = exp(x - maximum)` and `maximum = max(x)`."""

    maximum: int
    powers: int
    total: int  # from 1 to the width, or NaN


def softmaxes(loop: Loop) -> list[Softmax]:
    found, steps = [], loop.steps
    for number, total in loop.reductions.items():
        powers = steps[total.args[0]]
        if (total.op, total.dtype, powers.op) == ("sum", "float32", "exp"):
            shifted = steps[powers.args[0]]
            if shifted.op == "sub" and steps[shifted.args[1]] == Step("max", "float32", shifted.args[:1]):
                found.append(Softmax(shifted.args[1], total.args[0], number))
    return found


def rough_steps(loop: Loop) -> set[Step]:
    """The float32 steps on which only narrow floats depend, so that they can do without their last bits."""
    precise = {s.value for s in loop.stores if loop.buffers[s.access.buffer].dtype not in NARROW}
    for number, step in reversed(list(enumerate(loop.steps))):
        if step.op != "round_to" and (number in precise or step.op not in _SMOOTH):
            precise.update(step.args)
    ones = {i for i, step in enumerate(loop.steps) if step.op == "const" and step.attr == "1.0"}
    # Beside 1, as in GELU, only an erf's absolute error matters.
    parts: list[Step | Store] = [*loop.steps, *loop.stores]
    uses = [part.needs for part in parts if not _adds(part, ones)]
    precise.update(i for needs in uses for i in needs if loop.steps[i].op == "erf")
    return {step for i, step in enumerate(loop.steps) if i not in precise and step.dtype == "float32"}


def _adds(part: Step | Store, terms: set[int]) -> bool:
    return isinstance(part, Step) and part.op == "add" and not terms.isdisjoint(part.args)
