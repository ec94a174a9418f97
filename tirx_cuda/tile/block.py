"""A block's warps, their roles, and its shared memory."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, Literal

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from tirx_cuda.arch import MAX_THREADS_PER_BLOCK, MOST_IN_CLUSTER, REGISTERS_PER_SM, TENSOR_COLUMNS, WARP_SIZE
from tirx_cuda.errors import ArchError, OperandError
from tirx_cuda.intrinsics import barriers, tcgen05
from tirx_cuda.intrinsics.copies import fence_async_proxy
from tirx_cuda.intrinsics.mma import shared_address
from tirx_cuda.intrinsics.wgmma import pin
from tirx_cuda.tile.language import Expr, assign, divide, do, keep, leave_room_for, variable, when
from tirx_cuda.tile.tracing import Scopes, is_in_device_code, scopes, static, target, trace
from tirx_cuda.tvm_compat.parsing.objects import KernelObject
from tirx_cuda.tvm_compat.script import at_end_of, declare_dynamic_shared, open_frames

Instruction = Literal["mma", "wgmma", "tcgen05"]

GROUP_WARPS = 4  # in a warpgroup
GROUP_THREADS = GROUP_WARPS * WARP_SIZE
SWIZZLE_ALIGNMENT = 1024  # bytes: TMA and tensor cores repeat their swizzle every 8 rows of 128
MBARRIER_BYTES = 8

_PRODUCER_REGISTERS = {2: 40, 3: 32, 4: 24}  # by the number of consumer warpgroups, which get the rest
_MULTIPLIER_REGISTERS = 72  # for the descriptors of several teams
_MOST_REGISTERS = 255
_MOST_MBARRIERS = 120  # which leave a few bytes of their KiB for other small things


class Block(KernelObject):
    """The threads of a block. It takes the place of `T.thread_id`, after `T.cta_id`.

    warps: those that share each tile. With a producer, these are the consumers, in whole warpgroups.
    producer: adds a warpgroup that only loads. The kernel's work then stands in `producer` and `consumers`.
    cluster: blocks in a cluster, which can share the loads of a `Pipeline`.
    instruction: of tensor cores. With a producer the default is the target's best, and otherwise `"mma"`.
    across: `"mma"` cuts a tile's columns among this many warps, which saves reads of B. Others ignore it.
    teams: so many sets of `warps` consumers, each with tiles of its own. `team` is a thread's.
    loaders: adds so many warpgroups, whose threads fill pipelines in the role `loaders`.
    loader_registers: what each of those threads keeps, where the consumers can take the rest.
    multiplier: for `"tcgen05"`, one thread makes all the products, in the role `multiplier`.
    paired: each two blocks of the cluster have one multiplier, and each holds half of B.
    """

    def __init__(
        self,
        warps: int = 4,
        *,
        producer: bool = False,
        cluster: int = 1,
        instruction: Instruction | None = None,
        across: int = 1,
        teams: int = 1,
        loaders: int = 0,
        loader_registers: int = 88,
        multiplier: bool = False,
        paired: bool = False,
    ) -> None:
        if trace().block or scopes() or not is_in_device_code():
            raise OperandError("a kernel has one tile.Block, after T.device_entry() and in no loop or branch")
        self.arch, self.has_producer = target(), bool(producer)
        self.has_multiplier, self.is_paired = bool(multiplier), bool(paired)
        self.warps, self.cluster = static("warps", warps), static("cluster", cluster)
        self.teams, self.loader_groups = static("teams", teams), loaders and static("loaders", loaders)
        self.threads, self.groups = self.warps * WARP_SIZE, self.warps // GROUP_WARPS
        self._loader_registers = static("loader_registers", loader_registers)
        self.has_roles = self.has_producer or self.loader_groups > 0
        self._first_consumer = GROUP_WARPS * (self.has_producer + self.loader_groups)
        self._all_warps = self._first_consumer + self.warps * self.teams
        self.instruction = instruction or self._instructions()[0]
        self.across = static("across", across) if self.instruction == "mma" else 1
        self._check()

        leave_room_for(blocks=1)
        self.rank = T.cta_id_in_cluster([self.cluster]) if self.cluster > 1 else 0
        self._warp, self.lane = T.warp_id([self._all_warps]), T.lane_id([WARP_SIZE])
        self.is_consumer = self._warp >= self._first_consumer
        self.warp, self.team = self._warp, 0  # a loader's team is its warpgroup
        memory = T.alloc_buffer((0,), "uint8", scope="shared.dyn", align=SWIZZLE_ALIGNMENT, layout=None)
        IRBuilder.name("shared", memory)
        self._pool, self._base = T.SMEMPool(memory.data), keep("shared_base", shared_address(memory))
        if self.has_roles:  # the mask changes no bit, but keeps ptxas from working out addresses in loops
            do(pin(self._base))
            assign(self._base, self._base & -SWIZZLE_ALIGNMENT)

        self.role: str | None = None
        self.role_scopes: Scopes = ()
        self.has_begun = False  # whether it is too late to set up anything that several roles use
        self._roles: list[str] = []
        self._branch, self._other_branches, self._depth = ExitStack(), ExitStack(), 0
        self._parts: dict[Callable[[Block], Any], Any] = {}
        self._at_the_end: list[tuple[str | None, Callable[[], None]]] = []
        self._barriers, self._cluster_barriers = 1 + self.teams, 0
        self._arrivals, self._published = list[int](), 0  # at each mbarrier; and how many are set up
        if self.instruction == "tcgen05":
            self.tensor_memory = TensorMemory(self)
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
        if (block := Block.current()).has_roles and block.role != "consumers":
            raise OperandError("only consumers hold tiles; put this inside `with block.consumers():`")
        return block

    @property
    def thread(self) -> Expr:
        """Its number among the threads of its team."""
        return self.warp * WARP_SIZE + self.lane

    @property
    def has_tma(self) -> bool:
        return self.arch.has("sm_90")

    @property
    def registers(self) -> int:
        """The most that a thread which holds tiles can have."""
        return self._registers["consumers"]

    @functools.cached_property
    def _registers(self) -> dict[str, int]:
        """Of each role's threads, and at the launch."""
        at_launch = REGISTERS_PER_SM // 4 // math.ceil(self._all_warps / 4) // WARP_SIZE // 8 * 8
        at_launch, groups = min(at_launch, _MOST_REGISTERS), self.groups * self.teams
        shares = dict.fromkeys(("launch", "producer", "loaders", "consumers"), at_launch)
        if (
            self.has_roles
            and self._all_warps > 2 * GROUP_WARPS
            and barriers.setmaxnreg._codegen.exists_on(self.arch)
        ):
            shares["producer"] = _PRODUCER_REGISTERS.get(groups, _PRODUCER_REGISTERS[2])
            shares["producer"] = (
                _MULTIPLIER_REGISTERS if self.has_multiplier and self.teams > 1 else shares["producer"]
            )
            shares["loaders"] = min(at_launch, self._loader_registers)
            left = at_launch * self._all_warps // GROUP_WARPS
            left -= shares["producer"] * self.has_producer + shares["loaders"] * self.loader_groups
            shares["consumers"] = min(left // groups, _MOST_REGISTERS) // 8 * 8
        return shares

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

    def mbarriers(self, arrivals: int, count: int = 1) -> Expr:
        """The address of so many new ones. They lie together, so that no buffer is padded for them."""
        if self.has_begun or scopes() or len(self._arrivals) + count > _MOST_MBARRIERS:
            raise OperandError(
                "make pipelines before the block's roles, in no loop or branch, and with at most "
                f"{_MOST_MBARRIERS // 2} stages in all"
            )
        if not self._arrivals:
            self._mbarriers = self.reserve(_MOST_MBARRIERS * MBARRIER_BYTES)
        self._arrivals += [arrivals] * count
        return self._mbarriers + (len(self._arrivals) - count) * MBARRIER_BYTES

    def sync(self) -> None:
        """A barrier among the warps that share tiles. Tensor cores then see what those have written too."""
        if Block.computing().instruction != "mma":
            do(fence_async_proxy())
        self.barrier()

    def barrier(self) -> None:
        if self.instruction == "tcgen05":
            do(tcgen05.tcgen05_fence("before"))
        do(barriers.named_barrier(1 + self.team, self.threads) if self.has_roles else T.cuda.cta_sync())
        if self.instruction == "tcgen05":
            do(tcgen05.tcgen05_fence("after"))

    def cluster_sync(self) -> None:
        """A barrier among the consumers of all the cluster's blocks. Other roles pass it as they end."""
        if len(scopes()) > len(Block.computing().role_scopes):
            raise OperandError("a barrier of the whole cluster stands in no loop or branch")
        self._cluster_barriers += self.has_roles
        do(barriers.cluster_barrier())

    def publish_barriers(self) -> None:
        """Sets up the new mbarriers, a lane for each, and makes them visible to all who will use them."""
        for first in range(self._published, len(self._arrivals), WARP_SIZE):
            counts, own = self._arrivals[first : first + WARP_SIZE], self._arrivals[first]
            for lane, (previous, count) in enumerate(itertools.pairwise(counts), 1):
                own = T.Select(self.lane >= lane, count, own) if count != previous else own
            with when(tirx.all(self.warp == 0, self.lane < len(counts))):
                do(barriers.mbarrier_init(self._mbarriers + (first + self.lane) * MBARRIER_BYTES, own))
        self._published = len(self._arrivals)
        self._meet_all()

    def _meet_all(self) -> None:
        """Every thread of the cluster. Stores become visible only within each block."""
        if self.instruction == "tcgen05":
            do(tcgen05.tcgen05_fence("before"))
        if self.cluster == 1 or self.instruction == "tcgen05":
            do(T.cuda.cta_sync())
        if self.cluster > 1:
            do(barriers.cluster_barrier(relaxed=True))
        if self.instruction == "tcgen05":
            do(tcgen05.tcgen05_fence("after"))

    def await_previous_launch(self) -> None:
        """For a kernel with `launch_early`. It follows the block's pipelines, and precedes its roles."""
        if self._roles or scopes():
            raise OperandError("await_previous_launch stands before the roles, and in no loop or branch")
        self._begin()
        trace().must_await = False
        if self.has_tma:
            do(barriers.await_previous_launch())
            with when(self._warp == min(1, self._all_warps - 1)):  # which has taken tensor memory by now
                do(barriers.allow_next_launch())

    @contextmanager
    def elected(self, warp: int = 0) -> Iterator[None]:
        """One thread of this team, and always the same."""
        with when(self.warp == warp), when(T.cuda.elect_sync() != 0):
            yield

    @contextmanager
    def producer(self) -> Iterator[None]:
        """The code that loads boxes: one thread's where the target has TMA, and otherwise a warpgroup's."""
        with self._in_role("producer"), self.elected() if self.has_tma else nullcontext():
            self.role_scopes = scopes()
            yield

    @contextmanager
    def multiplier(self) -> Iterator[None]:
        """The code of the one thread that multiplies. It stands next to the producer's."""
        is_leader = when(self.rank % 2 == 0) if self.is_paired else None
        with self._in_role("multiplier"), is_leader or nullcontext(), self.elected(1):
            self.role_scopes = scopes()
            yield

    def loaders(self) -> AbstractContextManager[None]:
        """The code of the warpgroups whose own threads fill stages."""
        return self._in_teams("loaders", GROUP_WARPS * self.has_producer, GROUP_WARPS, self.loader_groups)

    @contextmanager
    def consumers(self) -> Iterator[None]:
        """The code of the warps that hold tiles. They get the registers that the others can spare."""
        with self._in_teams("consumers", self._first_consumer, self.warps, self.teams):
            if self.instruction == "tcgen05" and not self.has_multiplier:
                self.at_the_end(self.tensor_memory.drain)
            yield

    @contextmanager
    def _in_teams(self, role: str, first: int, warps: int, teams: int) -> Iterator[None]:
        with self._in_role(role):
            self.warp, self.role_scopes = keep("own_warp", self._warp - first), scopes()
            if teams > 1:
                self.team, self.warp = (keep("team", part) for part in divide(self.warp, warps))
            yield
        self.warp, self.team = self._warp, 0

    @property
    def _all_roles(self) -> dict[str, Expr]:
        """With the test of a thread's warpgroup for each. The multiplier is in the producer's."""
        first, is_helper = self._warp < GROUP_WARPS, self._warp < self._first_consumer
        roles = {
            "producer": (self.has_producer, first),
            "multiplier": (self.has_multiplier, first),
            "loaders": (self.loader_groups, tirx.all(is_helper, ~first) if self.has_producer else is_helper),
            "consumers": (self.has_roles, self.is_consumer),
        }
        return {role: test for role, (exists, test) in roles.items() if exists}

    @contextmanager
    def _in_role(self, role: str) -> Iterator[None]:
        """Roles are the branches of one `if`, in which ptxas keeps more in uniform registers."""
        if role not in self._all_roles:
            option = {"multiplier": "multiplier=True", "loaders": "loaders=1"}.get(role, "producer=True")
            raise OperandError(f"this block has no role {role}; make it with {option}")
        if role in self._roles or self.role or len(scopes()) > self._depth:
            raise OperandError(f"`with block.{role}()` stands once, and in no loop, branch or other role")
        together = {"producer", "multiplier"} & {*self._all_roles}
        if 0 < len(together & {*self._roles}) < len(together) and role not in together:
            raise OperandError("the producer's code and the multiplier's stand next to each other")
        own = together if role in together else {role}
        is_last = {*self._roles, *own} == {*self._all_roles}
        if own.isdisjoint(self._roles):
            self._begin()
            if not is_last:
                self._other_branches.enter_context(T.If(self._all_roles[role]))
                self._branch.enter_context(T.Then())
            count = self._registers["producer" if role in together else role]
            if count != self._registers["launch"]:
                do(barriers.setmaxnreg(count, grow=count > self._registers["launch"]))
        self.role = role
        self._roles.append(role)
        yield
        self._end_role()
        if own.issubset(self._roles):
            self._branch.close()
            if is_last:
                self._other_branches.close()
            else:
                self._other_branches.enter_context(T.Else())
        self.role, self.role_scopes, self._depth = None, (), len(scopes())

    def _begin(self) -> None:
        if self.has_roles and not self.has_begun:
            self.has_begun = True
            self.publish_barriers()
            if self.instruction == "tcgen05":
                self.tensor_memory.allocate()

    def _instructions(self) -> list[Instruction]:
        """Those that it can use, the best first."""
        has_tcgen05 = any(map(self.arch.has, tcgen05.TARGETS)) and self.groups <= 2
        has_tcgen05 = has_tcgen05 and (self.has_multiplier or self.teams == 1)
        newer: list[Instruction] = (
            ["tcgen05"] if has_tcgen05 else ["wgmma"] if self.arch.has("sm_90a") else []
        )
        return [*newer * self.has_roles, "mma"]

    def _check(self) -> None:
        most = (MAX_THREADS_PER_BLOCK // WARP_SIZE - self._first_consumer) // self.teams
        if self.warps > most or (self.has_roles and self.warps % GROUP_WARPS):
            rule = "a multiple of 4 up to" if self.has_roles else "at most"
            raise OperandError(f"warps must be {rule} {most}, not {self.warps}")
        if self.warps % self.across:
            raise OperandError(f"across must divide the {self.warps} warps, which {self.across} does not")
        if self.cluster > 1 and not self.has_tma:
            raise ArchError(f"clusters need sm_90 or later, but the target is {self.arch}")
        if self.cluster > MOST_IN_CLUSTER:
            raise OperandError(f"a cluster has at most {MOST_IN_CLUSTER} blocks, not {self.cluster}")
        if self.instruction not in self._instructions():
            choices = " or ".join(map(repr, self._instructions()))
            raise ArchError(f"on {self.arch} this block's instruction is {choices}, not {self.instruction!r}")
        if self.teams > 1 and not self.has_roles:
            raise OperandError("teams need a producer or loaders")
        if self.has_multiplier and not (self.has_producer and self.instruction == "tcgen05"):
            raise ArchError(f"a multiplier needs a producer and tcgen05, but here it is {self.instruction}")
        if self.is_paired and (self.cluster % 2 or not self.has_multiplier):
            raise OperandError("paired blocks need a multiplier, and a cluster of an even size")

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
        if missing := [role for role in self._all_roles if role not in self._roles]:
            raise OperandError(
                f"this block has the role {missing[0]}, so it needs `with block.{missing[0]}():`"
            )
        if trace().must_await:
            raise OperandError("a kernel with tile.launch_early() must call block.await_previous_launch()")
        self._end_role()
        for _ in range(self._cluster_barriers):
            with when(self._warp < self._first_consumer):
                do(barriers.cluster_barrier())
        if self.cluster > 1 or self.instruction == "tcgen05":  # others may still be using its memory
            self._meet_all()
        if self.instruction == "tcgen05":
            self.tensor_memory.free()
        declare_dynamic_shared(max(self._pool.offset, 16))


class TensorMemory:
    """All of the SM's, which a block holds from before its roles until its end."""

    def __init__(self, block: Block) -> None:
        self._block, self._used = block, 0
        self._barrier, self._result = block.mbarriers(1), block.alloc((1,), "int32", 4)
        self._base, self._parity = variable("tensor_memory", 0), variable("parity", 0)

    def allocate(self) -> None:
        """The second warp does it, for itself and the consumers. Loads need not wait."""
        block = self._block
        with when(block.warp == 1):
            do(tcgen05.tmem_alloc(shared_address(self._result), TENSOR_COLUMNS, block.is_paired))
        with when(tirx.any(block.warp == 1, block.is_consumer)):
            do(tcgen05.tcgen05_fence("before"))
            do(barriers.named_barrier(block.new_barriers(1), WARP_SIZE + block.teams * block.threads))
            do(tcgen05.tcgen05_fence("after"))
            assign(self._base, self._result[0])

    def reserve(self, columns: int, alignment: int = 16) -> Expr:
        first = -(-self._used // alignment) * alignment
        self._used = first + columns
        if self._used > TENSOR_COLUMNS:
            raise OperandError(
                f"this brings the block's tensor memory to {self._used} columns, of {TENSOR_COLUMNS}"
            )
        return self._base + first

    def drain(self) -> None:
        """Wait for every product that the consumers have started. A barrier must precede the next call."""
        with self._block.elected():
            do(tcgen05.tcgen05_commit(self._barrier))
        do(barriers.mbarrier_wait(self._barrier, self._parity))
        do(tcgen05.tcgen05_fence("after"))
        assign(self._parity, self._parity ^ 1)

    def free(self) -> None:
        with when(self._block.warp == 1):
            do(tcgen05.tmem_free(self._base, TENSOR_COLUMNS, self._block.is_paired))
