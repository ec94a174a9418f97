"""Runs real PTX on the CPU, with sanitizers and a profile. It imports neither TVM nor torch.

api.py         `launch`
settings.py    launch options
arguments.py   Python arguments to parameters and buffers
views.py       the memory under an array or a tensor
tensor_map.py  TMA descriptors
profile.py     counts, and `record`
faults.py      errors
decode.py      PTX text to a decoded kernel, cached
ptx/           parser, linker and control-flow analyses
isa/           what each instruction means, by family
machine/       threads, memory, scheduling and the sanitizers
sampling/      follows a few blocks of a launch, for an estimate
numerics/      rounding, formats and tensor-core sums
"""

from tirx_cuda.emulator.api import launch
from tirx_cuda.emulator.faults import InvalidPTX, KernelFault, Unsupported
from tirx_cuda.emulator.profile import LineProfile, Profile, record
from tirx_cuda.emulator.settings import options
from tirx_cuda.emulator.tensor_map import TensorMap
from tirx_cuda.source_map import SourceLine

__all__ = [
    "InvalidPTX",
    "KernelFault",
    "LineProfile",
    "Profile",
    "SourceLine",
    "TensorMap",
    "Unsupported",
    "launch",
    "options",
    "record",
]
