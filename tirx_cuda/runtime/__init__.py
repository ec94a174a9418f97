"""Running a built kernel. TVM's own host function checks the arguments and sizes the launch.

kernel.py       `build` and `Kernel`
custom_op.py    a kernel's call as a torch op
gradients.py    what autograd is told of our results and writes
gpu.py          CUDA tensors: TVM's CUDA runtime with our cubin
emulated.py     CPU tensors: the emulator in place of that runtime
tensors.py      CPU memory as the host function expects to see it
allocations.py  the memory of the GPU that `emulate` provides
cuda_module.py  `build_cuda`: kernels in CUDA C++, which have no host function
signatures.py   their names and parameters
cubins.py       their launch on a GPU
timing.py       GPU timing
sampling.py     estimates of the launches that a call makes in the emulator
recording.py    `export`: the launches that a Python function makes
export/         artifacts, which run without the compiler
"""

from tirx_cuda import _plugin

_plugin.load()
