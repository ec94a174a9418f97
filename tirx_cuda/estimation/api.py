"""`estimate`."""

from dataclasses import replace
from typing import Any

import torch
from tvm import ir, tirx

from tirx_cuda.arch import get_arch
from tirx_cuda.emulation import torch_tensors
from tirx_cuda.emulation.session import emulate
from tirx_cuda.errors import LaunchError
from tirx_cuda.estimation.stand_ins import StandIns
from tirx_cuda.runtime import sampling
from tirx_cuda.runtime.kernel import Kernel, build
from tirx_cuda.runtime.recording import takes_arch
from tirx_cuda.runtime.signatures import demangled
from tirx_cuda.timing.estimate import Estimate
from tirx_cuda.timing.gpus import get_gpu


def estimate(function: Any, /, *args: Any, gpu: str = "H100", **kwargs: Any) -> Estimate:
    """How long a GPU would spend in the kernels that `function(*args, **kwargs)` launches, and why.

    function: a `Kernel` or a `@T.prim_func`, a library or compiled function, or anything that launches
        kernels of ours, of TVM's or of Triton's. If it has a parameter called `arch`, that gets the GPU's.
    gpu: "A100", "H100", "H200" or "B200".

    Tensors may be on the device `meta`, except integers that steer a kernel. No argument is changed.
    """
    chosen, stand_ins = get_gpu(gpu), StandIns()
    if isinstance(function, tirx.PrimFunc | ir.IRModule):
        function = build(function, chosen.arch.name)
    elif isinstance(function, Kernel) and get_arch(function.arch).capability != chosen.arch.capability:
        function = function.built_for(chosen.arch)
    elif not callable(function):
        raise LaunchError(f"estimate takes something to call, not {type(function).__name__}")
    if takes_arch(function, *args, **kwargs):
        kwargs["arch"] = chosen.arch.name
    args = tuple(stand_ins.of(f"argument {place}", each) for place, each in enumerate(args))
    kwargs = {name: stand_ins.of(name, each) for name, each in kwargs.items()}
    with emulate(chosen.arch.name), torch.no_grad(), torch_tensors.noting_ops() as ops:
        found = sampling.estimates(lambda: function(*args, **kwargs), chosen, stand_ins.blank)
    if not found:
        ran = f"; torch's own ops ({', '.join(ops)}) have no PTX to estimate" if ops else ""
        raise LaunchError(f"{getattr(function, '__name__', function)} launched no kernel{ran}")
    launches = [replace(each, name=demangled(each.name)[0]) for each in found]
    return Estimate(chosen.name, launches, tuple(ops))
