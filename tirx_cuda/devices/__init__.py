"""Where plans run.

device.py       what every device does
arrays.py       between torch and NumPy with no copy
interpreter.py  NumPy, which defines what each op means
cpu/            TVM's LLVM target, and BLAS
gpu.py          our CUDA kernels, on a GPU or in the emulator
table.py        devices by name
steps.py        turns a work item into a call of its device
aliases.py      inputs that share memory
flags.py        what a plan's checks set when they fail
executable.py   a plan, ready to run, and the cache of those
"""

from tirx_cuda import _plugin

_plugin.load()
