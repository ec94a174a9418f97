"""Python functions, parsed for a GEMM's epilogue.

source.py      a function's syntax tree, checked, and errors that point into it
vocabulary.py  the functions that it may call
names.py       what its names mean, and whether they still mean that
precision.py   its dtypes: what it computes in, and its casts
evaluation.py  runs it on lazy tensors
recipe.py      what it takes and gives, however it is called
mods.py        attention's `score_mod` and `mask_mod`, traced in the same way
order.py       fits its permutations and reductions to the order in which a GEMM meets its sums
call.py        the arguments of a `gemm` call with an epilogue, checked
fused.py       one kind of such a call: planned, and ready to run
epilogue.py    `tc.epilogue` and `tc.Epilogue`
"""
