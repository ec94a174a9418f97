"""From a graph to the launches that compute it.

fusion.py      groups ops into launches
attention.py   recognises softmax(QK)V
operands.py    a matmul's operands as strided views of memory
records.py     the plan's fields
describe.py    what follows from a group of ops: its kind, its reads and its resources
planner.py     puts a plan together, and shares out buffers
validate.py    what every plan must satisfy
plan.py        `Plan`, and its stored form
display.py     a plan as a table or a picture
index.py       integer expressions of a loop's variables
loop.py        a work item as a loop over rows and columns
lowering.py    from a work item to its loop
vectors.py     which of a loop's accesses are contiguous
"""
