"""The spellings of an op's name: `tirx.cuda.x`, `cuda.x` and `cuda_x` are one op."""

import keyword

from tirx_cuda.errors import RegistrationError

# TVM's device namespaces. `ptx_legacy` stands before `ptx`, which is a prefix of it.
NAMESPACES = ("cuda", "ptx_legacy", "ptx", "s_tir", "nvshmem", "nki")
LIBRARY = "tirx.cuda.tc"  # the group of our own intrinsics


def canonical_name(name: str) -> str:
    """The Op name for any spelling: `cuda_x`, `cuda.x` and `tirx.cuda_x` all give `tirx.cuda.x`."""
    if not isinstance(name, str):
        raise RegistrationError(f"an op's name is a string such as 'cuda.my_op', not {name!r}")
    name = name.removeprefix("tirx.")
    if "." not in name:
        for namespace in NAMESPACES:
            if name.startswith(f"{namespace}_"):
                return f"tirx.{namespace}.{name.removeprefix(f'{namespace}_')}"
    return f"tirx.{name}"


def script_path(name: str) -> list[str]:
    """The attributes that lead from `T` to a canonical name."""
    return name.split(".")[1:]


def check_callable(name: str) -> None:
    """Refuse a canonical name that TVMScript could not spell as `T.cuda.x(...)`."""
    path = script_path(name)
    for part in path:
        if not (part.isascii() and part.isidentifier()) or keyword.iskeyword(part):
            raise RegistrationError(f"cannot register {name!r}: {part!r} is not a name that Python can call")
    if len(path) > 1 and path[0] not in NAMESPACES:
        raise RegistrationError(
            f"cannot register {name!r}: {path[0]!r} is not one of the namespaces {', '.join(NAMESPACES)}"
        )
