"""Runs the sm_100a kernels of PyPI's `tirx-kernels` in the emulator, and compares them with torch.

pip install --no-deps tirx-kernels==0.1.2.post1
python -m scripts.survey [NAME...]

The package's own tests compare with libraries that need a GPU. So a case here makes its inputs and launches
with the package's helpers, at a small size, and gives torch's result beside the kernel's.

__main__.py     running each case in a process of its own, and the count
cases.py        declaring a case, and what counts as agreement
findings.py     the kernels that have a real fault, and those that have no case
formats.py      fp4 and block scales
gemms.py, attention.py, recurrences.py, rows.py   the cases
"""
