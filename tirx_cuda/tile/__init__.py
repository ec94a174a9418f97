"""Typed tiles, with their copies, products and pipelines. docs/tiles.md is the manual.

Each operation emits registered intrinsics into the kernel that is being parsed or built.

language.py       statements and variables
tracing.py        the kernel that is being traced, and its target
block.py          a block's warps, their roles and its shared memory
layouts.py        which thread holds which element
registers.py      `Tile`, its arithmetic and its reductions
reduction.py      a reduction's identity and steps
tensors.py        tensors in global memory, and their boxes
transfers.py      loads and stores between those and registers
shared.py         a swizzled matrix in shared memory
copies.py         filling one, by `cp.async` or TMA
gathering.py      or with rows from anywhere
rings.py          the barriers of a ring of stages, and turns
pipeline.py       a ring of shared tiles between a producer and its consumers
operands.py       which tiles tensor cores can multiply
products.py       `Accumulator`, and the products that are in flight
warp_products.py  those products by `mma.sync`, or in float32
tensor_memory.py  by `tcgen05`, and the memory that holds their sums
panels.py         sums a few at a time: for epilogues, transposed, or added across a cluster
schedule.py       the order of a matrix's tiles, and of groups of rows
strips.py         a thread's share of a run of elements of any length
rows.py           rows of any length, in strips
elements.py       elementwise work on any number of elements, in strips
"""

from tirx_cuda import _plugin

_plugin.load()

from tirx_cuda.tile.block import Block  # noqa: E402
from tirx_cuda.tile.copies import copy  # noqa: E402
from tirx_cuda.tile.pipeline import Pipeline, Slot  # noqa: E402
from tirx_cuda.tile.products import Accumulator, dot  # noqa: E402
from tirx_cuda.tile.registers import Tile, apply, full, join, maximum, minimum, where, zeros  # noqa: E402
from tirx_cuda.tile.rings import Turns  # noqa: E402
from tirx_cuda.tile.schedule import Groups, Schedule  # noqa: E402
from tirx_cuda.tile.shared import SharedTile  # noqa: E402
from tirx_cuda.tile.tensor_memory import TensorRing  # noqa: E402
from tirx_cuda.tile.tensors import Boxes, staged  # noqa: E402
from tirx_cuda.tile.tracing import launch_early, target  # noqa: E402
from tirx_cuda.tile.transfers import load, store  # noqa: E402

__all__ = [
    "Accumulator", "Block", "Boxes", "Groups", "Pipeline", "Schedule", "SharedTile", "Slot", "TensorRing",
    "Tile", "Turns", "apply", "copy", "dot", "full", "join", "launch_early", "load", "maximum", "minimum",
    "staged", "store", "target", "where", "zeros",
]  # fmt: skip
