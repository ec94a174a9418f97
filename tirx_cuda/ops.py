"""The intrinsic library: `ops.warp_sum` is `T.cuda.tc.warp_sum`. Editors read ops.pyi, beside this file."""

from typing import Any

from tirx_cuda.registry import namespaces
from tirx_cuda.registry.names import LIBRARY


def __getattr__(name: str) -> Any:
    if name not in __dir__():
        raise AttributeError(f"the intrinsic library has no {name!r}; `tirx-cuda ops` lists what it has")
    return getattr(namespaces.find(LIBRARY), name)


def __dir__() -> list[str]:
    return sorted(vars(namespaces.find(LIBRARY)))
