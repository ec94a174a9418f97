"""Matrix multiplication.

api.py          `gemm`: its arguments, checked and brought to one form
product.py      one checked product, and the launches that it needs
epilogues.py    its scales, or a plan's loop, between the sums and the store
config.py       tile shapes: the default for a problem, and the autotuner's candidates
spec.py         one specialisation, and the parameters that both templates take
ampere.py       the `mma.sync` template, for sm_80 and later
specialised.py  the warp-specialised template: wgmma on sm_90a, and tcgen05 on Blackwell
passes.py       the small kernels before and after: packing an operand, and adding up split sums
"""
