"""Intrinsics as attributes of TVMScript's `T`: `T.cuda.x`, `T.ptx.x`, `T.cuda.group.x`."""

from typing import Any

from tirx_cuda.errors import RegistrationError
from tirx_cuda.registry.names import script_path
from tirx_cuda.tvm_compat.script import SCRIPT, set_script_attribute


class GroupNamespace:
    """The intrinsics that share a dotted prefix."""


def find(name: str) -> Any:
    """What `T` has under a canonical name, or None."""
    found = SCRIPT
    path = script_path(name)
    for depth, part in enumerate(path):
        if depth and not is_namespace(found):
            prefix = ".".join(path[:depth])
            raise RegistrationError(f"cannot register {name}: T.{prefix} is an instruction, not a group")
        found = getattr(found, part, None)
        if found is None:
            break
    return found


def is_namespace(value: object) -> bool:
    return type(value).__name__.endswith("Namespace")  # the rule by which TVM tells, too


def place(name: str, value: Any) -> None:
    *groups, last = script_path(name)
    if not groups:
        set_script_attribute(last, value)
        return
    owner = SCRIPT
    for group in groups:
        if not hasattr(owner, group):
            setattr(owner, group, GroupNamespace())
        owner = getattr(owner, group)
    setattr(owner, last, value)
