"""From PTX text to a `Kernel`, once for each text and entry."""

from functools import lru_cache

from tirx_cuda.arch import ARCHS, Arch
from tirx_cuda.emulator import isa
from tirx_cuda.emulator.machine.kernel import Kernel, Step
from tirx_cuda.emulator.ptx import flow
from tirx_cuda.emulator.ptx.dataflow import Dataflow
from tirx_cuda.emulator.ptx.layout import lay_out_constants, lay_out_shared
from tirx_cuda.emulator.ptx.link import link
from tirx_cuda.emulator.ptx.parser import parse
from tirx_cuda.emulator.ptx.syntax import Module
from tirx_cuda.errors import LaunchError

_ATTRIBUTES = {
    *("maxntid", "reqntid", "reqnctapercluster", "explicitcluster", "maxclusterrank"),  # limit the launch
    "blocksareclusters",
    *("maxnreg", "minnctapersm", "maxnctapersm"),  # only guide ptxas
}


@lru_cache(maxsize=64)
def decode(ptx: str, entry: str) -> Kernel:
    module = parse(ptx)
    function = module.functions.get(entry)
    if function is None or not function.is_entry or function.body is None:
        entries = [name for name, found in module.functions.items() if found.is_entry and found.body]
        raise LaunchError(f"the PTX has no entry {entry!r}; it has: {', '.join(entries) or 'none'}")
    if unknown := function.attributes.keys() - _ATTRIBUTES:
        raise module.unsupported(f"the directive .{min(unknown)} is not modelled", function.line)
    arch, linked = _target(module), link(module, function)
    shared = lay_out_shared(module, linked.symbols, arch.capability)
    constant_bytes = lay_out_constants(linked.symbols)
    dataflow = Dataflow(linked.instructions)
    ops = [
        isa.Op(module, arch, linked.instructions, index, dataflow)
        for index in range(len(linked.instructions))
    ]
    steps = _in_convergence_order([isa.decode(op) for op in ops])
    live_peak = _add_liveness(steps)
    has_async_reads = any(op.reads_async_proxy for op in ops)
    return Kernel(module, function, arch, linked, shared, constant_bytes, steps, has_async_reads, live_peak)


def _target(module: Module) -> Arch:
    name, line = module.target, module.target_line
    if name in ARCHS:
        return ARCHS[name]
    number = name.removeprefix("sm_").rstrip("af")
    if not (name.startswith("sm_") and number.isdigit() and len(number) <= 4):
        raise module.invalid(f"{name} is not a target", line)
    if int(number) < 75:  # the driver compiles such PTX for whatever GPU it has
        return ARCHS["sm_75"]
    raise module.unsupported(f"target {name} is not one of {', '.join(ARCHS)}", line)


def _in_convergence_order(steps: list[Step]) -> list[Step]:
    order = flow.convergence_order([step.successors for step in steps])
    position = {old: new for new, old in enumerate(order)}
    ordered = [steps[old] for old in order]
    for step in ordered:
        step.next = position.get(step.next, -1)
        step.targets = tuple(position[target] for target in step.targets)
    return ordered


def _add_liveness(steps: list[Step]) -> int:
    """Returns the most registers that are ever live together."""

    def bits(slots: tuple[int, ...]) -> int:
        return sum(1 << slot for slot in set(slots))

    reads = [bits(step.reads) for step in steps]
    overwrites = [0 if step.guard else bits(step.writes) for step in steps]
    live = flow.live_registers([step.successors for step in steps], reads, overwrites)
    for step, before in zip(steps, live, strict=True):
        after = 0
        for successor in step.successors:
            after |= live[successor]
        step.live = before
        step.dead = tuple(slot for slot in {*step.reads, *step.writes} if not after >> slot & 1)
    return max(registers.bit_count() for registers in live)
