"""What Dynamo's errors mean to the user."""

from __future__ import annotations

import ast
import contextlib
import re
import warnings
from collections.abc import Iterator

from tirx_cuda.errors import Error, GraphError, LaunchError
from tirx_cuda.frontends import origin
from tirx_cuda.frontends.tracing import compat
from tirx_cuda.frontends.tracing.refusals import ON_VALUES, refusal

# Dynamo's words for mistakes in the function, and what Python would raise.
_MISTAKES: dict[str, type[Exception]] = {
    "assertion failed": AssertionError,
    "failed to find name": NameError,
    "failed to bind arguments": TypeError,
    "TypeError when making fake": TypeError,
}
_UNKNOWN = re.compile(r"trace the builtin `(<unknown module>\.)?(.*?)\.`|marked that the function `(.*?)`")
_ON_VALUES = re.compile(r"data.dependent|dynamic shape|tolist|argument types \[[^]]*'Tensor'", re.IGNORECASE)


@contextlib.contextmanager
def explaining() -> Iterator[None]:
    """Turns Dynamo's errors into the function's own, or into refusals at the user's line."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Dynamo does not know how to trace")  # the refusal will say
            yield
    except Exception as error:
        stack = [(frame.filename, frame.lineno) for frame in getattr(error, "real_stack", None) or ()]
        with origin.replaying(place := origin.innermost(stack)):
            explained = _explained(error)
        explained.__suppress_context__ = True
        if isinstance(explained, Error):
            raise explained from None
        file, _, line = place.rpartition(":")  # which never ran, and so is in no traceback yet
        code = compile("raise error", file, "exec").replace(co_firstlineno=int(line), co_name="<compiled>")
        exec(code, {"error": explained})


def _explained(error: BaseException) -> BaseException:
    text, causes = str(error), [error]
    while isinstance(causes[-1], compat.DynamoError) and (
        x := causes[-1].__cause__ or causes[-1].__context__
    ):
        causes.append(x)
    first = causes[-1]
    if is_op := isinstance(error, compat.OpFailed):  # newer releases put more errors between it and the op's
        first = first.__cause__ if first.__cause__ and str(first).startswith("Dynamo failed") else first
    if re.search(
        r"\bSym(Int|Float|Bool)\b|unbacked symbols", text
    ):  # with no history, a symbol is a tensor's value
        return refusal(f"cannot compile this call: {ON_VALUES}", data_dependent=True)
    context = text.partition("Developer debug context: ")[2].partition("\n")[0]
    if not is_op and (observed := [x for x in causes if isinstance(x, compat.RaisedInside)]):
        return _raised(observed[0], context.removeprefix("raised exception "))
    explanation = text.partition("Explanation: ")[2].partition("\n")[0].rstrip(". ")
    for words, kind in _MISTAKES.items():
        if words in text.partition("\n")[0]:
            return kind(context if kind is TypeError else explanation if kind is NameError else "")
    if is_op and not isinstance(first, compat.UNSUPPORTED):
        is_ours = isinstance(first, GraphError | LaunchError) or "no fake impl" in str(first)
        return refusal(f"cannot compile this call: {first}") if is_ours else first
    if effects := re.search(r"side effects happened.*double check: (.*)", text):
        return refusal(f"cannot export a function that changes Python's state: {effects[1]}")
    if not isinstance(error, compat.DynamoError | AssertionError):
        return error
    if _ON_VALUES.search(text.partition("Hint:")[0]):
        return refusal(f"cannot compile this call: {ON_VALUES}", data_dependent=True)
    if message := re.search(r"User-inserted graph break. Message: (.*)", text):
        return refusal(message[1])
    if "inplace view" in explanation:
        return refusal("cannot compile this call: it changes an input's shape or strides in place")
    if unknown := _UNKNOWN.search(text):
        explanation = f"it calls {unknown[2] or unknown[3]}, whose results cannot be guarded"
    return refusal(
        f"cannot compile this call: {explanation or text.splitlines()[0]}. Move it out of the function, or "
        "use torch.compile(backend='tirx_cuda'), which runs such code between its graphs"
    )


def _raised(observed: BaseException, described: str) -> BaseException:
    """The exception that the function itself raises, of which Dynamo keeps only the class and the `repr`."""
    kinds = [kind for kind, its in compat.RAISED_AS.items() if its is type(observed)]
    try:
        args = ast.literal_eval(f"[{described.partition('(')[2][:-1]}]")
    except (SyntaxError, ValueError):
        args = [described]
    try:
        return kinds[0](*args)
    except (LookupError, TypeError):
        return refusal(f"the function raises {described}")
