"""From a graph to the launches that compute it.

abilities.py   what a device has kernels for
traits.py      what fusion must know of each op beforehand
groups.py      the ops of one launch, while they are gathered
fusion.py      groups ops into launches
attention.py   recognises softmax(QK)V
masks.py       recognises a causal mask
operands.py    a matmul's operands as strided views of memory
prologues.py   the elementwise work on an operand that joins its product
records.py     the plan's fields
describe.py    what follows from a group of ops: its kind, its reads and its resources
planner.py     puts a plan together, and shares out buffers
validate.py    what every plan must satisfy
plan.py        `Plan`, and its stored form
display.py     a plan as a table or a picture
index.py       integer expressions of a loop's variables
loop.py        a work item as a loop over rows and columns
lowering.py    from a work item to its loop
precision.py   which of a loop's steps may be approximate
vectors.py     which of a loop's accesses are contiguous
"""
