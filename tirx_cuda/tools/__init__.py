"""The work behind the commands. Each tool returns plain data, which `cli` prints.

bench.py       checks and measures the library's kernels
roofline.py    the least time that a reference GPU could take
catalogue.py   the registered ops
packs.py       writes a new pack of intrinsics
inspection.py  one kernel's code, resources and profile
cuda_files.py  the same for a file of CUDA C++
planning.py    the plan of a function in a user's file
export.py      artifacts from a user's file, and the runtime wheel
doctor.py      whether this installation works
user_files.py  loads a user's Python file, and finds what the options name in it
"""
