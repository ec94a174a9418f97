"""A case's inputs: random, scalar, from a safetensors file, or from the reference's own entry point."""

import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import safetensors
import torch

from tirx_cuda.dtypes import name_of
from tirx_cuda.workloads.draws import random_tensor, stored_shape
from tirx_cuda.workloads.problem import Case
from tirx_cuda.workloads.trace import Failure, Status

_SEED = 200
_ROUNDING = 2**-8  # the most by which bfloat16 rounds
_ROUNDED_PAIRS = 3

Values = dict[str, Any]  # by input, in the order of the arguments
EntryPoint = Callable[[dict[str, Any], torch.device], Any]


def make(
    case: Case,
    entry_point: EntryPoint | None,
    device: torch.device,
    draw: int,
    valid: Callable[[Values], Mapping[str, Any]] | None = None,
) -> Values:
    """`valid` replaces some of the random inputs, and may stand in for files that are missing."""
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(_SEED + draw)  # for each draw, or a solution that sets the seed would get the same one again
    sources = case.workload.inputs
    values: Values = {name: source.value for name, source in sources.items() if source.type == "scalar"}
    custom = entry_point(case.axes | values, device) if entry_point and is_custom(case) else {}
    for name, source in sources.items():
        if source.type == "random" or (valid and name in missing(case)):
            values[name] = random_tensor(case, name, device)
        elif source.type == "safetensors":
            values[name] = _checked(case, name, _loaded(case, name), device, Status.RUNTIME_ERROR)
        elif source.type == "custom":
            if not isinstance(custom, Mapping) or name not in custom:
                message = f"{case.definition.custom_inputs_entrypoint} must return a dict that holds {name!r}"
                raise Failure(Status.INVALID_REFERENCE, message)
            values[name] = _checked(case, name, custom[name], device, Status.INVALID_REFERENCE)
    for name, value in (valid(values) if valid else {}).items():
        if name in sources and (sources[name].type == "random" or name in missing(case)):
            values[name] = value.to(values[name])
    return {name: values[name] for name in sources}


def missing(case: Case) -> list[str]:
    """The inputs whose files were not found."""
    return [name for name, source in case.workload.inputs.items() if source.path and name not in case.blobs]


def check_constraints(case: Case, values: Values) -> None:
    """On inputs that break its premises, a reference may give something that is easy to match."""
    for text in case.definition.constraints or ():
        try:
            holds = bool(eval(text.strip(), {"torch": torch, **case.axes, **values}))
        except Exception:  # some are remarks that only look like Python
            continue
        if not holds:
            advice = "give a workload that meets it, or pass --rule official, which ignores it"
            raise Failure(Status.INVALID_REFERENCE, f"the inputs break the constraint `{text}`; {advice}")


def is_custom(case: Case) -> bool:
    return any(source.type == "custom" for source in case.workload.inputs.values())


def without_data(case: Case) -> Values:
    """Meta tensors, which are enough to trace with."""
    return {
        name: case.workload.inputs[name].value
        if operand.shape is None
        else torch.empty(stored_shape(case, name), dtype=getattr(torch, operand.dtype), device="meta")
        for name, operand in case.definition.inputs.items()
    }


def copies(values: Values) -> Values:
    return {name: v.clone() if isinstance(v, torch.Tensor) else v for name, v in values.items()}


def changed(before: Values, after: Values) -> set[str]:
    """The tensors that are no longer the same, bit for bit."""
    return {
        name
        for name, x in before.items()
        if isinstance(x, torch.Tensor)
        and not ((y := after[name]).shape == x.shape and y.dtype == x.dtype and _bits(x).equal(_bits(y)))
    }


def zeroed(tensor: torch.Tensor) -> torch.Tensor:
    _bits(tensor).zero_()
    return tensor


def rounded(values: Values) -> Iterator[Values]:
    """A few sets of inputs that are off by a rounding to bfloat16. Each element goes both up and down."""
    for seed in range(_ROUNDED_PAIRS if any(map(_is_continuous, values.values())) else 0):
        for step in (_ROUNDING, -_ROUNDING):
            generator = torch.Generator().manual_seed(seed)
            moved = copies(values)
            for x in filter(_is_continuous, moved.values()):
                is_up = torch.randint(2, x.shape, dtype=torch.bool, generator=generator).to(x.device)
                x.copy_(torch.where(is_up, x * (1 + step), x * (1 - step)))
            yield moved


def rescaled(values: Values, factor: float) -> Values:
    return {name: x * factor if _is_continuous(x) else x for name, x in values.items()}


def _is_continuous(value: Any) -> bool:
    """Whether it is a tensor of floats that are neither quantised nor all whole, as a mask's are."""
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point() and value.itemsize > 1
    return is_float and not value.equal(value.round())


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.view(integers[tensor.itemsize])


def _loaded(case: Case, name: str) -> torch.Tensor:
    source = case.workload.inputs[name]
    if name not in case.blobs:
        where = "in the current folder, or any folder above the workload's file"
        raise Failure(Status.RUNTIME_ERROR, f"input {name}: there is no {source.path} {where}")
    with safetensors.safe_open(case.blobs[name], "pt") as file:
        tensor: torch.Tensor = file.get_tensor(source.tensor_key or "")
    return tensor


def _checked(case: Case, name: str, value: Any, device: torch.device, blame: Status) -> Any:
    operand = case.definition.inputs[name]
    if operand.shape is None or (value is None and operand.optional):
        return value
    shape = operand.sizes(case.axes)
    if not isinstance(value, torch.Tensor):
        found = type(value).__name__
    elif name_of(value.dtype) == operand.dtype and (
        value.shape == shape or value.shape == stored_shape(case, name)  # files declare fp4 both ways
    ):
        return value.to(device)
    else:
        found = f"{value.dtype} {list(value.shape)}"
    raise Failure(blame, f"input {name} is {found}, but the definition says {operand.dtype} {list(shape)}")
