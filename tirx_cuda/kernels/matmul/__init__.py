"""Matrix multiplication.

api.py          `gemm`: its arguments, checked and brought to one form
scaled.py       `scaled_gemm`
widened.py     weights in fp8 or fp4, as a prologue
int4.py         `int4_gemm`, and its weights
grouped.py      `grouped_gemm`
planned.py      a plan's product, with its loops
product.py      one checked product of any of those, and the launches that it needs
epilogues.py    its scales, or a plan's loop, between the sums and the store
config.py       the ways to cut up a product, and which of them can serve
choice.py       the default among those, and the autotuner's candidates
spec.py         one specialisation, and the parameters that both kernels take
ampere.py       the kernel for plain products by `mma.sync`
specialised.py  the warp-specialised kernel, for all others
work.py         the tiles that each of its blocks takes
scales.py       its scales along K
passes.py       the small kernels before and after: packing an operand, and adding up split sums
"""
