"""Tensor programs as graphs. It knows NumPy, and nothing of TVM or torch.

node.py       the one node type
elements.py   element types, and how a value changes from one to another
sizes.py      sizes and floats that stay symbolic, and the guards on them
layout.py     strided views, which is the only kind of view
rules.py      type rules
ops.py        the op table: each op's type rule, meaning and cost
build.py      makes nodes, folding constants and merging views as it goes
graph.py      nodes in order, without common subexpressions or dead code
reads.py      which elements of its inputs a graph reads
rewrites.py   what makes a graph safe and parallel to run
stored.py     a graph as JSON values
"""
