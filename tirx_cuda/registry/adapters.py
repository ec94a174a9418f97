"""From a function over its declared types to the call that TVM can print.

TVM passes a flat list of scalars or vectors. An adapter gathers those into arrays or takes them lane by
lane, and is inlined away.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import ir, tirx

from tirx_cuda.dtypes import BY_TVM_NAME, DType
from tirx_cuda.errors import BuildError
from tirx_cuda.registry.binding import Binding, registers
from tirx_cuda.registry.function import BIT_CAST, Function, cuda_type, define, includes
from tirx_cuda.registry.types import Pointer, Scalar
from tirx_cuda.tvm_compat.backend import vector_type
from tirx_cuda.tvm_compat.nodes import dtype_of, split_lanes

_LANES = "template <class T, int N>\nstruct tc_lanes {\n  T at[N];\n};"


@dataclass(frozen=True)
class Adapted:
    name: str
    args: Sequence[ir.Expr]
    sources: tuple[str, ...]
    tags: tuple[str, ...] = ()


def flatten(function: Function, binding: Binding, args: Sequence[ir.Expr], result: str) -> Adapted:
    """Call `function` on `args`, one for each operand, for a value of TVM type `result`."""
    flat: list[ir.Expr] = []
    parameters, before, after = [], [], []
    is_direct = result == (binding.value.dtype.tvm if binding.value else "")  # needs no adapter, so far
    for operand, arg in zip(binding.operands, args, strict=True):
        extent = f"[{operand.length}]" if operand.length else ""
        before.append(f"{cuda_type(operand.type)} {operand.variable}{extent};")
        for element, value in zip(operand.elements, registers(arg), strict=True):
            while operand.writes and isinstance(value, tirx.Cast):
                value = value.value  # a bool buffer is stored as int8, and read through a cast
            name, declared = f"tc_{len(flat)}", operand.type
            flat.append(value)
            if isinstance(declared, Pointer):
                parameters.append(f"{'const ' * declared.readonly}void* {name}")
                before.append(f"{element} = ({cuda_type(declared)}){name};")
                if isinstance(declared.element, Scalar):
                    is_direct &= declared.element.dtype.tvm == dtype_of(value)
                continue
            actual = _known(dtype_of(value))
            is_direct &= actual == declared.dtype and not operand.length
            parameters.append(f"{actual.cuda}{'&' * operand.writes} {name}")
            if operand.reads:
                before.append(f"{element} = {_convert(name, actual, declared.dtype)};")
            if operand.writes:
                after.append(f"{name} = {_convert(element, declared.dtype, actual)};")
    if is_direct:
        return Adapted(function.name, flat, function.sources)

    call = f"{function.name}({', '.join(operand.variable for operand in binding.operands)});"
    if binding.value:
        call = f"auto tc_value = {call}"
        after.append(f"return {_convert('tc_value', binding.value.dtype, _known(result))};")
    returns = _known(result).cuda if binding.value else "void"
    lines = [*before, call, *after]
    name, sources = define(f"{function.name}_call", returns, parameters, lines, function.sources)
    return Adapted(name, flat, sources)


def each_lane(
    function: Function, declared: Sequence[str], args: Sequence[ir.Expr], value: str, result: str
) -> Adapted:
    """Apply a scalar function to every lane of `args`, or its packed form to every pair of lanes.

    `declared` and `value` are the function's TVM types, and `result` is the call's vector type.
    """
    element, lanes = split_lanes(result)
    flat = [arg.value if isinstance(arg, tirx.Broadcast) else arg for arg in args]
    lines, lane_of = [], []  # the C++ for each argument's lane `{i}`
    for number, (wanted, arg) in enumerate(zip(declared, flat, strict=True)):
        actual, count = split_lanes(dtype_of(arg))
        if count == 1:
            same = actual == wanted or not ir.is_prim_expr(arg)
            lane_of.append(f"a{number}" if same else _convert(f"a{number}", _known(actual), _known(wanted)))
        else:
            lines.append(
                f"const auto v{number} = tc_bits<tc_lanes<{_known(actual).cuda}, {count}>>(a{number});"
            )
            lane_of.append(_convert(f"v{number}.at[{{i}}]", _known(actual), _known(wanted)))

    if function.packed and element == value and lanes % 2 == 0:
        function, step = function.packed, 2
        half, pair = _known(value).cuda, _known(f"{value}x2").cuda
        pairs = []
        for lane in lane_of:
            both = "{{" + lane.format(i="2 * i") + ", " + lane.format(i="2 * i + 1") + "}}"
            pairs.append(f"tc_bits<{pair}>(tc_lanes<{half}, 2>{both})")
        call = f"{function.name}({', '.join(pairs)})"
        lines.append(f"tc_lanes<{pair}, {lanes // 2}> out;")
    else:
        step = 1
        call = f"{function.name}({', '.join(lane.format(i='i') for lane in lane_of)})"
        call = _convert(call, _known(value), _known(element))
        lines.append(f"tc_lanes<{_known(element).cuda}, {lanes}> out;")
    returns, tags = vector_type(_known(element), lanes)
    lines += ["#pragma unroll", f"for (int i = 0; i < {lanes // step}; ++i) out.at[i] = {call};"]
    lines.append(f"return tc_bits<{returns}>(out);")

    prefix = f"template <{', '.join(f'class A{n}' for n in range(len(flat)))}>\n"
    parameters = [f"A{n} a{n}" for n in range(len(flat))]
    types = [Scalar(BY_TVM_NAME[name]) for name in (*declared, value) if name in BY_TVM_NAME]
    needs = [*includes(types), BIT_CAST, _LANES, *function.sources]
    name, sources = define(f"{function.name}_x{lanes}", returns, parameters, lines, needs, prefix)
    return Adapted(name, flat, sources, tags)


def _known(name: str) -> DType:
    if name not in BY_TVM_NAME:
        raise BuildError(f"TVM passes it {name} on this target, which an intrinsic cannot take")
    return BY_TVM_NAME[name]


def _convert(value: str, source: DType, target: DType) -> str:
    """Lowering may narrow an index, or hold a bool in an integer."""
    if source == target:
        return value
    if "float" in (source.kind, target.kind):
        raise BuildError(f"TVM has replaced {target.tvm} by {source.tvm}; use the tirx or the s_tir pipeline")
    return f"({target.cuda})({value})"
