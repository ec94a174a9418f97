"""Matrix multiplication.

api.py       `gemm`: its arguments, checked and brought to one form
product.py   one checked product, and the launches that it needs
config.py    tile shapes: the default for a problem, and the autotuner's candidates
spec.py      one specialisation, and the parameters that both templates take
slot.py      the slot between the sums and the store, and the scales that may fill it
results.py   from a warp's sums to global memory, through that slot
ampere.py    the `mma.sync` template, for sm_80 and later
products.py  its inner products: tensor cores, or float32 arithmetic
hopper.py    the wgmma template, for sm_90a
passes.py    the small kernels before and after: packing an operand, and adding up split sums
"""
