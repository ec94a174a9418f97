"""`Accumulator`, which tensor cores add to, and the products that are in flight.

The rules for a product in flight are the same for every instruction, so that a kernel which is right for one
target is right for all.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

import tvm_ffi
from tvm import ir, tirx

from tirx_cuda.errors import OperandError
from tirx_cuda.intrinsics import wgmma
from tirx_cuda.intrinsics.tcgen05 import tcgen05_fence
from tirx_cuda.tile.block import GROUP_WARPS, Block
from tirx_cuda.tile.language import Expr, assign, do, repeated, unrolled, when
from tirx_cuda.tile.layouts import fragment_columns, fragments
from tirx_cuda.tile.operands import kinds_of
from tirx_cuda.tile.registers import HALVES, Tile, converted
from tirx_cuda.tile.shared import STEP, Loan, SharedTile
from tirx_cuda.tile.tensor_memory import TensorTile
from tirx_cuda.tile.tracing import Scopes, encloses, scopes, static_shape
from tirx_cuda.tile.warp_products import a_fragment, sum_fragment, warp_product
from tirx_cuda.tvm_compat.script import at_end_of, is_loop

_GROUP_ROWS, _MOST_COLUMNS = 64, 256  # of one wgmma


class _Ring(Protocol):
    stages: int
    late: Expr

    def release(self, stage: Expr, loan: Loan) -> None: ...


@dataclass(eq=False)
class _Product:
    sums: Accumulator
    operands: tuple[Tile | SharedTile, SharedTile]
    scopes: Scopes
    is_group: bool  # whether it is a group of wgmma's, which only a wait completes
    owed: list[tuple[_Ring, Expr, Loan]] = field(default_factory=list)  # the stages to release after it
    late: list[tuple[_Ring, Loan]] = field(
        default_factory=list
    )  # those of the same that outlasted their scope


class InFlight:
    """A block's products that have not been waited for, oldest first, as its code is traced."""

    def __init__(self, block: Block) -> None:
        self.products: list[_Product] = []
        block.at_the_end(self._check_empty)

    def start(self, product: _Product) -> None:
        self.products.append(product)
        for operand in product.operands:
            operand.readers.append(product)
        for scope in filter(is_loop, product.scopes):
            at_end_of(scope, functools.partial(self._end_of_trip, product, scope))

    def wait(self, sums: Accumulator) -> None:
        if not (own := [product for product in self.products if product.sums is sums]):
            return
        here, newer = scopes(), self.products[self.products.index(own[-1]) + 1 :]
        if len(here) > len(own[0].scopes) or not all(encloses(here, product.scopes) for product in own):
            raise OperandError(
                f"{sums!r} might not be waited for here; wait where its product began, or outside"
            )
        left = self._surely_latest(newer, here)
        done, self.products = self.products[: len(self.products) - len(left)], left
        if any(product.is_group for product in done):
            do(wgmma.wgmma_wait(sum(product.is_group for product in left)))
        for product in done:
            for operand in product.operands:
                operand.readers.remove(product)
            if product.is_group:
                _pin(product.sums)
            for ring, stage, loan in product.owed:
                ring.release(stage, loan)
            for ring, loan in product.late:
                self._release_late(ring, loan, -1)

    def release_after(self, ring: _Ring, stage: Expr, loan: Loan) -> None:
        readers = [p for p in self.products if any(getattr(x, "loan", None) is loan for x in p.operands)]
        if not (readers and readers[-1].is_group):
            ring.release(stage, loan)
            return
        readers[-1].owed.append((ring, stage, loan))
        if here := scopes():
            at_end_of(here[-1], functools.partial(self._defer, readers[-1], here))

    def _defer(self, product: _Product, here: Scopes) -> None:
        """A scope ends with stages still being read. They go back one trip late, when the next has begun."""
        if product not in self.products or not product.owed:
            return
        inside = [each for each in self.products if encloses(here, each.scopes)]
        do(wgmma.wgmma_wait(sum(each.is_group for each in self._surely_latest(inside, here))))
        rings = [ring for each in inside for ring, _, _ in each.owed]
        if ring := next((ring for ring in rings if ring.stages <= 1 or rings.count(ring) > 1), None):
            raise OperandError(
                f"products in flight would hold too many stages of {ring!r}; wait for one here"
            )
        for each in inside:
            for ring, stage, loan in each.owed:
                self._release_late(ring, loan, stage)
                each.late.append((ring, loan))
            each.owed.clear()

    @staticmethod
    def _release_late(ring: _Ring, loan: Loan, following: Expr) -> None:
        with when(ring.late >= 0):
            ring.release(ring.late, loan)
        assign(ring.late, following)

    @staticmethod
    def _surely_latest(products: list[_Product], here: Scopes) -> list[_Product]:
        """The last of these, as far back as each has begun exactly once on the way here."""
        unsure = [n for n, product in enumerate(products) if not encloses(product.scopes, here)]
        return products[unsure[-1] + 1 :] if unsure else products

    def _end_of_trip(self, product: _Product, loop: Any) -> None:
        """The next trip would meet it in flight."""
        for tile in (product.sums, *product.operands) if product in self.products else ():
            uses = tile.uses if tile is product.sums else tile.writes
            if any(scope.same_as(loop) for scope in uses):
                raise OperandError(
                    f"the next trip would use {tile!r} with a product in flight; wait in the loop"
                )

    def _check_empty(self) -> None:
        if self.products:
            raise OperandError(f"nothing waits for the product into {self.products[0].sums!r}")


class Accumulator(Tile):
    """A tile that tensor cores add to, which starts as zeros. For `tcgen05` it lies in tensor memory.

    dtype: `"float32"`, or `"int32"` for products of int8.
    """

    def __init__(self, shape: Sequence[int], dtype: str = "float32", *, _is_zero: bool = True) -> None:
        rows, columns = static_shape(shape)
        if dtype not in ("float32", "int32"):
            raise OperandError(f"an accumulator is float32 or int32, not {dtype}")
        if not 1 < columns <= _MOST_COLUMNS:
            raise OperandError(f"an accumulator has 16 to {_MOST_COLUMNS} columns, not {columns}")
        self.uses: list[Any] = []  # the loops in which anything but a product has used it
        super().__init__(*fragments(Block.computing(), rows, columns), dtype)
        if _is_zero:
            self.assign(0)

    def _allocate(self) -> None:
        if self.block.has_multiplier:
            raise OperandError("with a multiplier, sums come from a tile.TensorRing")
        is_remote = self.block.instruction == "tcgen05"
        self._remote = TensorTile(self.shape, self.dtype) if is_remote else None
        if not is_remote:
            super()._allocate()

    def __repr__(self) -> str:
        return f"an accumulator of {self.dtype}{list(self.shape)}"

    @property
    def own(self) -> Any:
        if self._remote:
            raise OperandError(f"{self!r} is in tensor memory; take the elements of its copy()")
        return super().own

    def check_use(self, writes: bool) -> None:
        super().check_use(writes)
        if any(product.sums is self for product in self.block.part(InFlight).products):
            raise OperandError(f"{self!r} has a product in flight; call its wait() first")
        self.uses += filter(is_loop, scopes())

    def read(self) -> Tile:
        self.check_use(writes=False)
        if not self._remote:
            return self
        with self._in_tensor_memory():
            return self._remote.load()

    @contextmanager
    def writing(self) -> Iterator[Tile]:
        self.check_use(writes=True)
        values = Tile(self.rows, self.columns, self.dtype) if self._remote else self
        yield values
        if self._remote:
            with self._in_tensor_memory():
                self._remote.store(values)
        elif self.block.instruction == "wgmma":  # or NVRTC may sink the write to a wait, and serialise wgmma
            _pin(self)

    def mma(self, a: SharedTile | Tile, b: SharedTile, accumulate: Any = True, *, tf32: bool = False) -> None:
        """Add `a @ b`; or unless `accumulate`, which may be a run-time value, store it.

        `a` may be in registers if it is of halves. `tf32` lets float32 use tensor cores.
        """
        self.start_mma(a, b, accumulate, tf32=tf32)
        self.wait()

    def start_mma(
        self, a: SharedTile | Tile, b: SharedTile, accumulate: Any = True, *, tf32: bool = False
    ) -> None:
        """As `mma`, but the product stays in flight until `wait`. More of them may follow it."""
        Tile.check_use(self, writes=False)
        a = a.read() if isinstance(a, Tile) else a
        if not isinstance(a, SharedTile | Tile):
            raise OperandError(f"multiplies a tile by a shared tile, not {a!r} by {b!r}")
        kinds, accumulate = kinds_of(self, a, b, tf32), _condition(accumulate)
        if isinstance(a, Tile) and (
            a.dtype not in HALVES or (a.rows, a.columns) != (self.rows, fragment_columns(a.shape[1]))
        ):
            raise OperandError("in registers, a must be halves that are laid out as sums are, with across=1")
        instruction = "mma" if kinds[0] == "f32" else self.block.instruction
        for operand in (a, b):
            if isinstance(operand, SharedTile):
                operand.use(by_threads=instruction == "mma", by_tcgen05=instruction == "tcgen05")
        if instruction == "wgmma":
            self._by_warpgroups(a, b, kinds, accumulate)
        elif self._remote and instruction == "tcgen05":
            self._by_tcgen05(self._remote, a, b, tf32, accumulate)
        else:
            self._by_warps(a, b, kinds, accumulate)
        self.block.part(InFlight).start(_Product(self, (a, b), scopes(), instruction == "wgmma"))

    def wait(self) -> None:
        """Until its products are done. Later ones into other accumulators stay in flight."""
        in_flight = self.block.part(InFlight)
        operands = [x for product in in_flight.products for x in product.operands]
        in_flight.wait(self)
        # Otherwise the wait can be left to its next use, and to the pipeline.
        if self._remote and any(isinstance(x, SharedTile) and not x.loan for x in operands):
            self.block.tensor_memory.drain()
            self.block.barrier()

    @contextmanager
    def _in_tensor_memory(self) -> Iterator[None]:
        """Around the threads' own loads and stores there."""
        self.block.tensor_memory.drain()
        yield
        self.block.barrier()

    def _by_tcgen05(self, sums: TensorTile, a: Any, b: SharedTile, tf32: bool, accumulate: Any) -> None:
        if isinstance(a, Tile):
            with self._in_tensor_memory():
                (held := TensorTile(a.shape, a.dtype)).store(a)
            a = held
        with self.block.elected():
            do(tcgen05_fence("after"))
            sums.mma(a, b, accumulate, tf32=tf32)

    def _by_warps(self, a: Any, b: SharedTile, kinds: tuple[str, str], accumulate: Any) -> None:
        sums: Tile = self
        if self._remote:
            with self._in_tensor_memory():
                sums = self._remote.load()
        if accumulate is not True:
            with nullcontext() if accumulate is False else when(tirx.Not(accumulate)):
                sums.set(lambda *_: tirx.const(0, self.dtype))
        product = warp_product(sums, kinds, slots=1)
        with unrolled(b.shape[0] * b.itemsize // product.step_bytes) as step:
            product.load(0, a, b, step)
            product.multiply(0)
        if self._remote:
            with self._in_tensor_memory():
                self._remote.store(sums)

    def _by_warpgroups(self, a: Any, b: SharedTile, kinds: tuple[str, str], accumulate: Any) -> None:
        first_row, transposes_b = self.block.warp // GROUP_WARPS * _GROUP_ROWS, not b.is_k_major("b")
        for tile in (self, a) if isinstance(a, Tile) else (self,):
            _pin(tile)
        do(wgmma.wgmma_fence())
        for slab in range(self.rows.own // 2):
            sums = [word for n in range(self.columns.own // 2) for word in sum_fragment(self, slab, n)]
            with unrolled(b.shape[0] * b.itemsize // STEP) as step:
                rest = b.descriptor("b", 0, step), accumulate is True or tirx.any(step > 0, accumulate)
                if isinstance(a, Tile):
                    held = a_fragment(a, slab, step)
                    do(wgmma.wgmma_from_registers(sums, held, *rest, kinds[0], transposes_b))
                    continue
                left = a.descriptor("a", first_row + self.rows.offset(2 * slab), step)
                if kinds[0] == "s8":
                    do(wgmma.wgmma_int8(sums, left, *rest))
                else:
                    do(wgmma.wgmma(sums, left, *rest, *kinds, not a.is_k_major("a"), transposes_b))
        do(wgmma.wgmma_commit())


def _condition(value: Any) -> Any:
    value = value.asobject() if isinstance(value, tvm_ffi.ObjectConvertible) else value
    if isinstance(value, tirx.IntImm) or not ir.is_prim_expr(value):
        return bool(value)
    return converted("bool", value)


def _pin(tile: Tile) -> None:
    with repeated(tile.rows.own) as i, repeated(tile.columns.own >> tile.is_packed) as j:
        do(wgmma.pin(tile.held[i, j]))


def dot(a: SharedTile | Tile, b: SharedTile, *, tf32: bool = False) -> Tile:
    """`a @ b`, as a new tile of float32, or of int32 for int8."""
    if not isinstance(a, SharedTile | Tile) or not isinstance(b, SharedTile):
        raise OperandError(f"multiplies a tile by a shared tile, not {a!r} by {b!r}")
    sums = Accumulator((a.shape[0], b.shape[1]), "int32" if a.dtype == "int8" else "float32", _is_zero=False)
    sums.mma(a, b, False, tf32=tf32)
    return sums.copy()
