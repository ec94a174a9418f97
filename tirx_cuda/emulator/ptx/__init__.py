"""From PTX text to one flat list of instructions.

syntax.py   the tree that the parser builds
tokens.py   the lexer and constant expressions
parser.py   directives, declarations and instructions
link.py     resolves names and inlines calls
layout.py   gives variables their addresses
flow.py     the order of basic blocks, and register liveness
"""
