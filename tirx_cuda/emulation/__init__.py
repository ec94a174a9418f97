"""`emulate`: other people's programs, unchanged, on a GPU that is the emulator.

session.py         `emulate` itself
programs.py        running a script or a module as `python` would
gpus.py            what the GPU says of itself
patches.py         changes to other libraries that end with the block
tvm_runtime.py     TVM: the globals of its CUDA runtime, and its timers
tvm_device.py      its C++ device API and module class
tvm_modules.py     compiling and launching the kernels of such a module
marks.py           torch: which CPU tensors count as the GPU's
torch_tensors.py   its functions on those
torch_cuda.py      `torch.cuda`
cuda_bindings.py   tensor maps that a program makes with `cuda.bindings`
dlpack.py          tensors that pass between torch and TVM
triton_driver.py   Triton: its driver, autotuner and timers
triton_kernels.py  launching a kernel that it has compiled, which needs no TVM
"""
