"""Our own intrinsics, written with the public decorator and nothing else.

They are named `T.cuda.tc.*`, so that they never take a name that a user might want.

arithmetic.py  NaN-propagating max, and the fast approximate functions
warp.py        reductions across a warp
memory.py      vector loads and stores that convert to and from float32
"""

import importlib
import pkgutil

from tirx_cuda import _plugin


def register_all() -> None:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")


_plugin.load()
