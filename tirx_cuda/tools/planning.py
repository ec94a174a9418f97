"""The plan of a function in a user's file."""

import contextlib
import inspect
import re
from typing import Any

import torch

from tirx_cuda.devices.device import TORCH_TYPES
from tirx_cuda.frontends.epilogues.epilogue import Epilogue
from tirx_cuda.frontends.tracing.function import CompiledFunction
from tirx_cuda.plan.plan import Plan
from tirx_cuda.tools import user_files
from tirx_cuda.tools.user_files import UserFile, UserFileError


def plan_target(
    target: str, args: list[str], inputs: str | None, device: str | None, arch: str | None
) -> Plan:
    """`target` is `FILE:FUNCTION`. `inputs` names a function of the file that makes the arguments."""
    path, name = user_files.split_target(target)
    if not name:
        raise UserFileError(f"name a file and its function as FILE:FUNCTION, not {target!r}")
    given = list(map(_argument, args))
    file = UserFile(path)
    function = file.function(name)
    positional, keywords = (given, {}) if inputs is None else file.arguments(inputs)
    with user_files.running(path):
        if isinstance(function, Epilogue):
            return _of_epilogue(function, positional, keywords, device, arch)
        if isinstance(function, CompiledFunction):
            device, arch = device or str(function._device or "emulator"), arch or function._arch
            function = function._function
        _check_arguments(target, function, positional, keywords)
        return CompiledFunction(function, device or "emulator", arch).plan(*positional, **keywords)


def _of_epilogue(
    epilogue: Epilogue, args: list[Any], keywords: dict[str, Any], device: str | None, arch: str | None
) -> Plan:
    """Its arguments are a and b, and then its operands."""
    operands = [name for name in epilogue.__signature__.parameters if name != "accum"]
    if device is not None:
        raise UserFileError("an epilogue is always planned for a GPU; leave out --device")
    if len(args) > 2 + len(operands):
        raise UserFileError(
            f"{epilogue!r} takes at most {2 + len(operands)} arguments: a, b and its operands"
        )
    factors = args[:2] or [keywords.pop(name, None) for name in "ab"]
    return epilogue.plan(*factors, **{"arch": arch} | keywords | dict(zip(operands, args[2:], strict=False)))


def _check_arguments(target: str, function: Any, args: list[Any], keywords: dict[str, Any]) -> None:
    try:
        with contextlib.suppress(ValueError):  # a builtin has no signature
            inspect.signature(getattr(function, "forward", function)).bind(*args, **keywords)
    except TypeError as error:
        raise UserFileError(
            f"{target}: {error}; give each argument, as in --arg float16:8x64, "
            "or name a function that returns them with --inputs"
        ) from None


def _argument(text: str) -> Any:
    """A meta tensor, so that a size costs nothing; or a number."""
    if (found := re.fullmatch(r"(\w+):(\d+(?:x\d+)*)?", text)) and found[1] in TORCH_TYPES:
        with contextlib.suppress(RuntimeError, TypeError):  # more elements than torch can count
            shape = [int(size) for size in found[2].split("x")] if found[2] else []
            return torch.empty(shape, dtype=TORCH_TYPES[found[1]], device="meta")
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    if text in (words := {"True": True, "False": False, "None": None}):
        return words[text]
    raise UserFileError(f"--arg takes DTYPE:SIZES, such as float16:8x64, or a number, not {text!r}")
