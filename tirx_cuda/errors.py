"""The exception tree. Every error that tirx-cuda raises derives from `Error`."""

import linecache
import re


class Error(Exception):
    """Base of every tirx-cuda error."""

    details: str = ""  # what the message leaves out: generated C++ and PTX, or a tool's whole report

    def __reduce__(self) -> tuple[object, ...]:
        # An error that has passed through TVM carries a C++ handle, which cannot be pickled.
        return type(self), self.args, {k: v for k, v in vars(self).items() if not k.startswith("__tvm")}


class RegistrationError(Error):
    """An intrinsic's definition is wrong, or its name is taken."""


class OperandError(Error, TypeError):
    """A kernel calls an intrinsic with the wrong arguments."""


class ArchError(Error, ValueError):
    """An architecture is unknown, or lacks something that a kernel needs."""


class BuildError(Error):
    """A kernel could not be turned into CUDA source, PTX or a cubin.

    A message that starts `file:line: ` gains a quotation of that line.
    """

    def __init__(self, message: str = "", details: str = "") -> None:
        place = re.match(r"(.+?):(\d+): ", message)
        text = linecache.getline(place[1], int(place[2])).strip() if place else ""
        first, newline, rest = message.partition("\n")
        is_quoted = rest.lstrip().startswith(text)  # as it is once unpickled
        super().__init__(message if is_quoted else f"{first}\n    {text}{newline}{rest}")
        self.details = details


class CheckError(Error, AssertionError):
    """An intrinsic disagrees with its reference, or has none."""


class LaunchError(Error, ValueError):
    """A kernel was given arguments or a launch shape that it cannot take."""


class DeviceError(Error):
    """The GPU is missing, or its driver refused a request."""


class GraphError(Error, ValueError):
    """A tensor operation was given shapes, dtypes or arguments that it cannot take."""


class IndexingError(GraphError, IndexError):
    """An index is outside its axis."""


class TraceError(Error):
    """A function cannot become a graph: it uses syntax or an op that we do not lower, or branches on data."""

    data_dependent: bool = False  # whether the function's control flow or shapes depend on a tensor's values


class InvalidPlan(Error, ValueError):
    """A plan is malformed, or would not compute its graph."""


class FileError(Error, ValueError):
    """A file is missing, damaged, or not what it should be."""
