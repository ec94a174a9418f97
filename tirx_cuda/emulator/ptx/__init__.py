"""From PTX text to one flat list of instructions.

syntax.py     the tree that the parser builds
tokens.py     the lexer
constants.py  constant expressions
parser.py     directives, declarations and instructions
names.py      resolves names
link.py       inlines calls
layout.py     gives variables their addresses
flow.py       the order of basic blocks, and register liveness
dataflow.py   where values come from and go to
"""
