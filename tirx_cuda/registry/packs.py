"""Intrinsic packs: modules of other distributions that register their intrinsics when imported."""

import warnings
from dataclasses import dataclass
from importlib.metadata import entry_points

GROUP = "tirx_cuda.intrinsics"


@dataclass(frozen=True)
class Pack:
    name: str
    module: str
    error: str | None = None


PACKS: list[Pack] = []


def load_all() -> None:
    """Import every installed pack. A broken one is a warning, since it must not break `import tvm`."""
    for entry in sorted(entry_points(group=GROUP), key=lambda entry: entry.name):
        try:
            entry.load()
            PACKS.append(Pack(entry.name, entry.value))
        except Exception as error:
            PACKS.append(Pack(entry.name, entry.value, f"{type(error).__name__}: {error}"))
            warnings.warn(f"intrinsic pack {entry.name!r} failed to load: {PACKS[-1].error}", stacklevel=1)
