"""NumPy, op by op. It defines what each op means, and follows the plan that a GPU would."""

from typing import Any

import numpy as np

from tirx_cuda.arch import Arch
from tirx_cuda.devices.arrays import to_numpy
from tirx_cuda.devices.device import Compiled, Device, Work
from tirx_cuda.graph.elements import convert
from tirx_cuda.graph.ops import OPS, evaluate
from tirx_cuda.plan.abilities import Abilities
from tirx_cuda.plan.describe import Task
from tirx_cuda.plan.lowering import Flag, Parameter


def parameters(task: Task) -> list[Parameter]:
    """What an interpreted item takes."""
    scalars = [node for node in task.computed if node.op == "scalar"]
    return [*task.reads, *scalars, *task.writes, *(Flag(x) for x in task.computed if x.op == "check")]


class Interpreter(Device):
    name = "interpreter"

    def __init__(self, arch: Arch, abilities: Abilities) -> None:
        super().__init__(arch)
        self.abilities = abilities

    def compile(self, work: Work) -> Compiled:
        assert isinstance(work, Task)
        names = parameters(work)

        def interpret(*args: Any) -> None:
            given = dict(zip(names, args, strict=True))
            values = {node: to_numpy(given[node]).reshape(node.shape) for node in work.reads}
            for node in work.computed:  # an update comes last, so views of its memory are stored before it
                operands = [values[x] for x in node.inputs]
                is_given = node.op == "scalar"
                values[node] = convert(given[node], node.dtype) if is_given else evaluate(node, operands)
                if node.op == "check" and not np.all(operands[0]):
                    given[Flag(node)].fill_(1)
                if node in work.writes and OPS[node.op].kind != "update":
                    to_numpy(given[node]).reshape(node.shape)[...] = values[node]

        return interpret
