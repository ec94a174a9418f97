"""One file that checks and times the library on a GPU machine that has only Python, torch and a driver.

__main__.py    the commands: `build` and `rehearse`
bundle.py      packs artifacts, recordings, the runtime and `remote/` into that file
kernels.py     the library's kernels: what is checked and what is timed
intrinsics.py  each intrinsic's checks, with what the emulator and its reference gave
launches.py    shared memory that grows, and workspaces
rehearsal.py   a machine with no GPU, for the bundle to run on
remote/        what runs there
"""
