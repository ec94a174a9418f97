"""Control flow (PTX ISA 9.7.12 and 9.7.19)."""

from tirx_cuda.emulator.isa.op import Op, nothing
from tirx_cuda.emulator.isa.system_calls import system_call
from tirx_cuda.emulator.isa.table import form
from tirx_cuda.emulator.machine.batch import Batch, Run
from tirx_cuda.emulator.machine.kernel import Exit, Jump, Mask, Outcome
from tirx_cuda.emulator.ptx.syntax import Group, Name


@form("bra [uni]")
def _branch(op: Op) -> Run:
    op.label(op.take(1)[0])
    op.falls_through = False
    return lambda batch, lanes: (Jump(lanes),)


@form("brx idx [uni]")
def _indexed_branch(op: Op) -> Run:
    index, table = op.take(2)
    if not isinstance(table, Group):
        raise op.invalid("brx.idx needs the label of a .branchtargets list")
    for label in table.items:
        op.label(label)
    read, count = op.source(index, "u32"), len(table.items)
    op.falls_through = False

    def run(batch: Batch, lanes: Mask) -> Outcome:
        if (beyond := batch.simplify(lanes & (read(batch) >= count))) is not None:
            raise batch.fault(
                "out-of-bounds", f"{batch.who_all(beyond)} index past the {count} branch targets"
            )
        groups = (batch.simplify(lanes & (read(batch) == target)) for target in range(count))
        return [Jump(group, target) for target, group in enumerate(groups) if group is not None]

    return run


@form("ret [uni]", "exit")
def _leave(op: Op) -> Run:
    if op.operands and op.name == "ret":  # from an inlined function: the linker has added where to
        return _branch(op)
    op.take(0)
    op.falls_through, op.exits = False, True
    return lambda batch, lanes: (Exit(lanes),)


@form("trap", "brkpt")
def _trap(op: Op) -> Run:
    op.falls_through = False

    def run(batch: Batch, lanes: Mask) -> None:
        raise batch.fault("trap", f"{batch.who_all(lanes)} executed {op.name}")

    return run


@form("nanosleep u32", "pmevent [mask]")
@form("griddepcontrol launch_dependents|wait", since="sm_90")
def _no_effect(op: Op) -> Run:
    """There is no time to pass, and an earlier launch has always finished."""
    return nothing


@form("call [uni]")
def _call(op: Op) -> Run:
    """The linker leaves `call label` for an inlined function, else `call name, (results), (arguments)`."""
    if len(op.operands) == 1:
        return _branch(op)
    name, results, arguments = op.operands
    assert isinstance(name, Name)
    assert isinstance(results, Group)
    assert isinstance(arguments, Group)
    if op.module.functions[name.text].body is not None:

        def too_deep(batch: Batch, lanes: Mask) -> None:
            raise op.unsupported(
                f"{batch.who_all(lanes)} call {name.text} at a greater depth than is modelled"
            )

        return too_deep
    return system_call(op, name.text, results.items, arguments.items)
