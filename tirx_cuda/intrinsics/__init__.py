"""Our own intrinsics, written with the public decorator and nothing else.

They are named `T.cuda.tc.*`, so that they never take a name that a user might want.

arithmetic.py   NaN-propagating max and min, and functions that take one instruction
activations.py  tanh, sigmoid, SiLU and GELU
halves.py       f16 and bf16, singly and in pairs
minifloats.py   fp8 and fp4
bits.py         popcount, `lop3` and funnel shifts
warp.py         reductions and scans across a warp
block.py        and across a block
memory.py       global loads and stores, with cache hints
atomics.py      atomic addition of vectors
mma.py          warp-wide matrix instructions
wgmma.py        Hopper's warpgroup matrix instructions
tcgen05.py      Blackwell's tensor memory and matrix instructions
copies.py       `cp.async` and TMA
barriers.py     mbarriers, named barriers and `setmaxnreg`
snippets.py     PTX that several of these share
collective.py   the PTX of a reduction or a scan

Their references are in `checking/library`. After a change here, run `python -m scripts.generate_library`.
"""

import importlib
import pkgutil

from tirx_cuda import _plugin


def register_all() -> None:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")


_plugin.load()
