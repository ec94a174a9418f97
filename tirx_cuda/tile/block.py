"""A block's warps, their roles, and its shared memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, Literal

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from tirx_cuda.arch import MAX_THREADS_PER_BLOCK, REGISTERS_PER_SM, TENSOR_COLUMNS, WARP_SIZE
from tirx_cuda.errors import ArchError, OperandError
from tirx_cuda.intrinsics import barriers, tcgen05
from tirx_cuda.intrinsics.copies import fence_async_proxy
from tirx_cuda.intrinsics.mma import shared_address
from tirx_cuda.intrinsics.wgmma import pin
from tirx_cuda.tile.language import Expr, assign, do, keep, leave_room_for, when
from tirx_cuda.tile.tracing import Scopes, is_in_device_code, scopes, static, target, trace
from tirx_cuda.tvm_compat.parsing.objects import KernelObject
from tirx_cuda.tvm_compat.script import at_end_of, declare_dynamic_shared, open_frames

Instruction = Literal["mma", "wgmma", "tcgen05"]

GROUP_WARPS = 4  # in a warpgroup
SWIZZLE_ALIGNMENT = 1024  # bytes: TMA and tensor cores repeat their swizzle every 8 rows of 128

_PRODUCER_REGISTERS = {2: 40, 3: 32, 4: 24}  # by the number of consumer warpgroups, which get the rest
_MOST_REGISTERS = 255
_CONSUMERS_BARRIER, _FIRST_TURN = 1, 2  # named barriers


class Block(KernelObject):
    """The threads of a block. It takes the place of `T.thread_id`, after `T.cta_id`.

    warps: those that hold tiles. With a producer, these are the consumers, in whole warpgroups.
    producer: adds a warpgroup that only loads. The kernel's work then stands in `producer` and `consumers`.
    cluster: blocks in a cluster, which can share the loads of a `Pipeline`.
    instruction: of tensor cores. With a producer the default is the target's best, and otherwise `"mma"`.
    across: `"mma"` cuts a tile's columns among this many warps, which saves reads of B. Others ignore it.
    """

    def __init__(
        self,
        warps: int = 4,
        *,
        producer: bool = False,
        cluster: int = 1,
        instruction: Instruction | None = None,
        across: int = 1,
    ) -> None:
        if trace().block or scopes() or not is_in_device_code():
            raise OperandError("a kernel has one tile.Block, after T.device_entry() and in no loop or branch")
        self.arch, self.has_producer = target(), bool(producer)
        self.warps, self.cluster = static("warps", warps), static("cluster", cluster)
        self.threads, self.groups = self.warps * WARP_SIZE, self.warps // GROUP_WARPS
        self.instruction = instruction or self._instructions()[0]
        self.across = static("across", across) if self.instruction == "mma" else 1
        self._check()

        leave_room_for(blocks=1)
        self.rank = T.cta_id_in_cluster([self.cluster]) if self.cluster > 1 else 0
        self._warp = T.warp_id([self.warps + GROUP_WARPS * self.has_producer])
        self.lane = T.lane_id([WARP_SIZE])
        self.warp = self._warp  # among those of its role
        memory = T.alloc_buffer((0,), "uint8", scope="shared.dyn", align=SWIZZLE_ALIGNMENT, layout=None)
        IRBuilder.name("shared", memory)
        self._pool, self._base = T.SMEMPool(memory.data), keep("shared_base", shared_address(memory))
        if self.has_producer:  # the mask changes no bit, but keeps ptxas from working out addresses in loops
            do(pin(self._base))
            assign(self._base, self._base & -SWIZZLE_ALIGNMENT)

        self.role: str | None = None
        self.role_scopes: Scopes = ()
        self._roles: list[str] = []
        self._branches = ExitStack()
        self._parts: dict[Callable[[Block], Any], Any] = {}
        self._at_the_end: list[tuple[str | None, Callable[[], None]]] = []
        self._barriers = _FIRST_TURN
        at_end_of(open_frames()[-1], self._finish)
        trace().block = self

    @staticmethod
    def current() -> Block:
        if (block := trace().block) is None:
            raise OperandError("tiles belong to a block's threads; make a tile.Block first")
        return block  # type: ignore[no-any-return]

    @staticmethod
    def computing() -> Block:
        """The current one, where its code is for the warps that hold tiles."""
        if (block := Block.current()).has_producer and block.role != "consumers":
            raise OperandError("only consumers hold tiles; put this inside `with block.consumers():`")
        return block

    @property
    def thread(self) -> Expr:
        """Its number among the threads of its role."""
        return self.warp * WARP_SIZE + self.lane

    @property
    def has_tma(self) -> bool:
        return self.arch.has("sm_90")

    @property
    def registers(self) -> int:
        """The most that a thread which holds tiles can have."""
        warps = self.warps + GROUP_WARPS * self.has_producer
        at_launch = REGISTERS_PER_SM // 4 // math.ceil(warps / 4) // WARP_SIZE // 8 * 8
        if not self._moves_registers:
            return min(at_launch, _MOST_REGISTERS)
        return (at_launch * (self.groups + 1) - _PRODUCER_REGISTERS[self.groups]) // self.groups // 8 * 8

    def alloc(self, shape: Sequence[int], dtype: str, align: int = 16) -> Any:
        """An ordinary buffer in the block's shared memory."""
        buffer = self._pool.alloc([static("a buffer's size", size) for size in shape], dtype, align=align)
        self._check_budget()
        return buffer

    def reserve(self, size: int, alignment: int = 16) -> Expr:
        """The address of so many new bytes of shared memory."""
        offset = -(-self._pool.offset // alignment) * alignment
        self._pool.move_base_to(offset + size)
        self._check_budget()
        return self._base + offset

    def view(self, dtype: str) -> tuple[Any, Expr]:
        """All of its shared memory as a flat buffer, and the address at which that starts."""
        size = self.arch.shared_per_block * 8 // tirx.const(0, dtype).ty.dtype.bits
        return T.decl_buffer((size,), dtype, self._pool.ptr, scope="shared.dyn", layout=None), self._base

    def part(self, make: Callable[[Block], Any]) -> Any:
        """What the block has only one of, made when it is first wanted."""
        if make not in self._parts:
            self._parts[make] = make(self)
        return self._parts[make]

    def at_the_end(self, emit: Callable[[], None], role: str | None = None) -> None:
        """Emit something where a role's code ends, by default the current one's; or else the kernel's."""
        self._at_the_end.append((role or self.role, emit))

    def new_barriers(self, count: int) -> int:
        """The first of so many named barriers that nothing else uses."""
        self._barriers += count
        if self._barriers > 16:
            raise OperandError("a block has only 16 named barriers")
        return self._barriers - count

    def sync(self) -> None:
        """A barrier among the warps that hold tiles. Tensor cores then see what those have written too."""
        if Block.computing().instruction != "mma":
            do(fence_async_proxy())
        self.barrier()

    def barrier(self) -> None:
        if self.instruction == "tcgen05":
            do(tcgen05.tcgen05_fence("before"))
        do(
            barriers.named_barrier(_CONSUMERS_BARRIER, self.threads)
            if self.has_producer
            else T.cuda.cta_sync()
        )
        if self.instruction == "tcgen05":
            do(tcgen05.tcgen05_fence("after"))

    def publish_barriers(self) -> None:
        """Makes new mbarriers visible to all who will use them."""
        do(barriers.cluster_barrier() if self.cluster > 1 else T.cuda.cta_sync())

    @contextmanager
    def elected(self) -> Iterator[None]:
        """One thread of this role, and always the same."""
        with when(self.warp == 0), when(T.cuda.elect_sync() != 0):
            yield

    @contextmanager
    def producer(self) -> Iterator[None]:
        """The code that loads: one thread's where the target has TMA, and otherwise a warpgroup's."""
        with self._in_role("producer", self._warp < GROUP_WARPS):
            if self._moves_registers:
                do(barriers.setmaxnreg(_PRODUCER_REGISTERS[self.groups]))
            with self.elected() if self.has_tma else nullcontext():
                self.role_scopes = scopes()
                yield

    @contextmanager
    def consumers(self) -> Iterator[None]:
        """The code of the warps that hold tiles. They get the registers that the producer can spare."""
        with self._in_role("consumers", self._warp >= GROUP_WARPS):
            if self._moves_registers:
                do(barriers.setmaxnreg(self.registers, grow=True))
            self.warp, self.role_scopes = keep("consumer_warp", self._warp - GROUP_WARPS), scopes()
            if self.instruction == "tcgen05":
                self.tensor_memory = TensorMemory(self)
            yield
        self.warp = self._warp

    @contextmanager
    def _in_role(self, role: str, is_own: Expr) -> Iterator[None]:
        if not self.has_producer:
            raise OperandError("this block has no roles; make it with producer=True")
        if role in self._roles or self.role or len(scopes()) > len(self._roles):
            raise OperandError(f"`with block.{role}()` stands once, and in no loop, branch or other role")
        # They are the two branches of one `if`, in which ptxas keeps more in uniform registers.
        is_first, self.role = not self._roles, role
        self._roles.append(role)
        if is_first:
            self.publish_barriers()
            self._branches.enter_context(T.If(is_own))
        with T.Then() if is_first else self._branches:
            yield
            self._end_role()
        if is_first:
            self._branches.enter_context(T.Else())
        self.role, self.role_scopes = None, ()

    @property
    def has_begun(self) -> bool:
        """Whether it is too late to set up anything that both roles use."""
        return bool(self._roles)

    @property
    def _moves_registers(self) -> bool:
        is_able = barriers.setmaxnreg._codegen.exists_on(self.arch)
        return self.has_producer and self.groups in _PRODUCER_REGISTERS and is_able

    def _instructions(self) -> list[Instruction]:
        """Those that it can use, the best first."""
        has_tcgen05 = any(map(self.arch.has, tcgen05.TARGETS)) and self.groups <= 2
        newer: list[Instruction] = (
            ["tcgen05"] if has_tcgen05 else ["wgmma"] if self.arch.has("sm_90a") else []
        )
        return [*newer * self.has_producer, "mma"]

    def _check(self) -> None:
        most = MAX_THREADS_PER_BLOCK // WARP_SIZE - GROUP_WARPS * self.has_producer
        if self.warps > most or (self.has_producer and self.warps % GROUP_WARPS):
            rule = "a multiple of 4 up to" if self.has_producer else "at most"
            raise OperandError(f"warps must be {rule} {most}, not {self.warps}")
        if self.warps % self.across:
            raise OperandError(f"across must divide the {self.warps} warps, which {self.across} does not")
        if self.cluster > 1 and not self.has_tma:
            raise ArchError(f"clusters need sm_90 or later, but the target is {self.arch}")
        if self.cluster not in (1, 2, 4, 8):
            raise OperandError(f"a cluster has 1, 2, 4 or 8 blocks, not {self.cluster}")
        if self.instruction not in self._instructions():
            choices = " or ".join(map(repr, self._instructions()))
            raise ArchError(f"on {self.arch} this block's instruction is {choices}, not {self.instruction!r}")

    def _check_budget(self) -> None:
        if self._pool.offset > self.arch.shared_per_block:
            raise OperandError(
                f"this brings the block's shared memory to {self._pool.offset:,} bytes, but {self.arch} has "
                f"{self.arch.shared_per_block:,}; take fewer stages or smaller tiles"
            )

    def _end_role(self) -> None:
        for role, emit in reversed(self._at_the_end):
            if role == self.role:
                emit()

    def _finish(self) -> None:
        if self.has_producer and len(self._roles) < 2:
            raise OperandError(
                "a block with a producer needs both `with block.producer()` and `block.consumers()`"
            )
        self._end_role()
        if self.cluster > 1:  # a block must outlive the others' arrivals at its barriers
            do(barriers.cluster_barrier())
        declare_dynamic_shared(max(self._pool.offset, 16))


class TensorMemory:
    """All of the SM's, which a block's consumers hold from their start to their end."""

    def __init__(self, block: Block) -> None:
        self._block, self._used = block, 0
        self._barrier, result = block.reserve(8, 8), block.alloc((1,), "int32", 4)
        with when(block.warp == 0):
            do(tcgen05.tmem_alloc(shared_address(result), TENSOR_COLUMNS))
        with block.elected():
            do(barriers.mbarrier_init(self._barrier, 1))
        block.barrier()
        self._base, self._parity = keep("tensor_memory", result[0]), keep("parity", 0)
        block.at_the_end(self._free)

    def reserve(self, columns: int) -> Expr:
        first, self._used = self._used, self._used + -(-columns // 32) * 32
        if self._used > TENSOR_COLUMNS:
            raise OperandError(
                f"this brings the block's tensor memory to {self._used} columns, of {TENSOR_COLUMNS}"
            )
        return self._base + first

    def drain(self) -> None:
        """Wait for every product so far. A barrier must follow before the next call."""
        with self._block.elected():
            do(tcgen05.tcgen05_commit(self._barrier))
        do(barriers.mbarrier_wait(self._barrier, self._parity))
        do(tcgen05.tcgen05_fence("after"))
        assign(self._parity, self._parity ^ 1)

    def _free(self) -> None:
        self.drain()
        self._block.barrier()
        with when(self._block.warp == 0):
            do(tcgen05.tmem_free(self._base, TENSOR_COLUMNS))


class Turns(KernelObject):
    """The consumers' warpgroups take turns, so that one's products run during another's arithmetic.

    Every warpgroup must take as many. It is for `wgmma`; with other instructions a turn is free at once.
    """

    def __init__(self) -> None:
        block = Block.computing()
        self._count = block.groups if block.instruction == "wgmma" else 1
        if len(scopes()) > len(block.role_scopes):
            raise OperandError("make tile.Turns in no loop or branch")
        if self._count > 1:
            self._first, self._group = block.new_barriers(self._count), block.warp // GROUP_WARPS
            with when(self._group == self._count - 1):
                self._meet(0, wait=False)
            block.at_the_end(self._take_last)

    @contextmanager
    def take(self) -> Iterator[None]:
        if self._count > 1:
            self._meet(self._group, wait=True)
        yield
        if self._count > 1:
            self._meet(1 - self._group if self._count == 2 else (self._group + 1) % self._count, wait=False)

    def _take_last(self) -> None:
        """No barrier may be left half way."""
        with when(self._group == 0):
            self._meet(0, wait=True)

    def _meet(self, group: Expr, wait: bool) -> None:
        do(barriers.named_barrier(self._first + group, 2 * GROUP_WARPS * WARP_SIZE, wait))
