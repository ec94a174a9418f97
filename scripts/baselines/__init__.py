"""Other compilers' kernels, compiled with no GPU and run in the emulator.

compiled.py          `Baseline`: a compiled Triton kernel, and its launch in the emulator
triton_kernels.py    hand-written Triton kernels
inductor_kernels.py  the kernels that torch.compile would generate for an H100
workloads.py         each kernel on real inputs: `run_triton` and `run_inductor`
"""
