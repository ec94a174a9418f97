"""A mixture of experts. Its routes are sorted by expert, so that two grouped products serve them all.

api.py      `moe` and `route`
routing.py  the kernel that chooses each token's routes, and sorts them
rows.py     the kernels before, between and after the products
"""
