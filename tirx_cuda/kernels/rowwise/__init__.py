"""`rmsnorm`, `softmax` and `silu_mul`.

api.py       the functions, and the arithmetic of each
dispatch.py  picks and remembers their specialisations
values.py    their tensors, and arithmetic over those in a tile's float32 registers
kernels.py   that arithmetic on the row template or the elementwise one
"""
