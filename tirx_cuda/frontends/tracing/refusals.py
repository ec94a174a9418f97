"""Errors at the user's line."""

from tirx_cuda.errors import TraceError
from tirx_cuda.frontends.origin import user_line

ON_VALUES = "it makes a shape, a branch or a Python number depend on a tensor's values; try torch.where"


def refusal(problem: str, data_dependent: bool = False) -> TraceError:
    error = TraceError(f"{user_line()}: {problem}")
    error.data_dependent = data_dependent
    return error
