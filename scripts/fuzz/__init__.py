"""An independent judge of `tc.build`: random kernels, whose text also runs as plain Python on NumPy scalars.

syntax.py     a kernel as a tree that can print itself, and the smaller trees near it
generator.py  seeded kernels
reference.py  what `T` and the intrinsics mean in plain Python
judge.py      builds a kernel, runs it both ways, and shrinks a disagreement
tiles.py      kernels that assign tiles, and their judge
undoing.py    the compiler without one of its mends
"""
