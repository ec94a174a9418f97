"""Instruction selection: rules that rewrite ordinary TIR into intrinsics, before TVM lowers it.

rules.py     `register_rule`, and the table that it fills
patterns.py  an expression with variables, and what it matches
products.py  a float product as its factors, whatever their order and grouping
rewrite.py   the pass
library/     our own rules, written with the public decorator
"""

from tirx_cuda import _plugin

_plugin.load()
