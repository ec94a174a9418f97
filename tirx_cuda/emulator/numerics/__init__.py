"""Arithmetic as the hardware does it, on NumPy arrays. Nothing here knows about threads.

arrays.py       array types, and packing values into memory cells
formats.py      floating-point formats: decoding, and rounding in every mode
packing.py      four-bit and six-bit elements in bytes
arithmetic.py   correctly rounded add, multiply, fma, divide and square root
tensor_core.py  matrix products, fast or bit for bit
"""
