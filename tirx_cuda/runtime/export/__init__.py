"""Writing an artifact, which `tirx_cuda.loader` reads.

writing.py    a kernel, or a list of launches, for each architecture
constants.py  the bytes of a constant that the launches use
library.py    one kernel as a shared library
wheel.py      the loader and TVM's runtime libraries, as a package of their own
"""
