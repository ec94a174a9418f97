"""Builds the kernels of PyPI's `tirx-kernels`, and says how their SASS differs between two checkouts.

pip install --no-deps tirx-kernels==0.1.2.post1
python -m scripts.public_kernels build before/      # in one checkout
python -m scripts.public_kernels build after/       # in the other
python -m scripts.public_kernels compare before/ after/
"""

import argparse
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tvm

import tirx_cuda as tc

ARCH = "sm_100a"
_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?!\s|NOP)(.*?)\s*;")


def functions_of(made: Any) -> Iterator[Any]:
    if isinstance(made, tvm.tirx.PrimFunc | tvm.IRModule):
        yield made
    else:
        for part in made.values() if isinstance(made, Mapping) else made:
            yield from functions_of(part)


def build(folder: Path, names: list[str]) -> None:
    """Writes each kernel's CUDA source and SASS in its first configuration, or why it does not build."""
    from tirx_kernels import registry

    folder.mkdir(parents=True, exist_ok=True)
    for name, record in registry.kernel_index().items():
        if ARCH not in record.runtime_cuda_archs or (names and name not in names):
            continue
        try:
            module = registry.load_kernel(name, strict=True)
            options = {key: value for key, value in module.CONFIGS[0].items() if key != "label"}
            kernels = [tc.build(function, ARCH) for function in functions_of(module.get_kernel(**options))]
        except Exception as error:
            (folder / f"{name}.error").write_text(f"{type(error).__name__}: {error}")
            (folder / f"{name}.sass").unlink(missing_ok=True)
            continue
        (folder / f"{name}.cu").write_text("".join(kernel.cuda_source for kernel in kernels))
        instructions = [line for kernel in kernels for line in _INSTRUCTION.findall(kernel.sass)]
        (folder / f"{name}.sass").write_text("\n".join(instructions))


def compare(before: Path, after: Path) -> None:
    paths, same = sorted(before.glob("*.sass")), 0
    for path in paths:
        if not (after / path.name).exists():
            print(f"{path.stem}: no longer builds")
            continue
        old, new = path.read_text().splitlines(), (after / path.name).read_text().splitlines()
        same += old == new
        if old != new:
            print(f"{path.stem}: {len(old)} instructions became {len(new)} ({len(new) / len(old):.3f})")
    print(f"{same} of {len(paths)} have the same SASS")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=["build", "compare"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("rest", nargs="*", help="kernels to build, or the folder to compare with")
    arguments = parser.parse_args()
    if arguments.command == "build":
        build(arguments.folder, arguments.rest)
    else:
        compare(arguments.folder, Path(*arguments.rest))
