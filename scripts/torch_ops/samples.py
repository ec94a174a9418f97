"""Runs torch's own OpInfo samples through `tc.compile`, and compares them with eager."""

import functools
import random
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import tirx_cuda as tc
from scripts.torch_ops.claims import DTYPES, REFUSED

OPS = {".".join(filter(None, (op.name, op.variant_test_name))): op for op in op_db}

# OpInfo calls these through a wrapper that sets the generator's state, which no compiled function can do.
_UNSEEDED = {
    "nn.functional.dropout": (F.dropout, functools.partial(F.dropout, inplace=True)),
    "nn.functional.scaled_dot_product_attention": (F.scaled_dot_product_attention, None),
}

# rtol and atol. float32's are ten times torch's default rtol, as in torch's own tests of Inductor.
TOLERANCES = {torch.float32: (1.3e-5, 1.5e-5), torch.bfloat16: (1.6e-2, 1e-5), torch.float16: (1e-3, 1e-5)}


def run(name: str, device: str, enough: int | None = None, seed: int = 0) -> Counter[str]:
    """Counts the samples that pass, and those refused as the page says. Anything else raises.

    enough: stop once so many have passed, taking them in a seeded order.
    """
    found, counts = list(_all_cases(name)), Counter[str]()
    random.Random(seed).shuffle(found)
    for function, tensors, description in found:
        try:
            counts["passed"] += check(name, function, tensors, device)
        except Exception as error:
            if not (
                isinstance(error, tc.TraceError)
                and name in REFUSED
                and re.search(REFUSED[name][0], str(error))
            ):
                error.add_note(f"{name}: {description}")
                raise
            counts["refused"] += 1
        if counts["passed"] == enough:
            break
    assert counts["passed"], f"no sample of {name} ran"
    return counts


@functools.lru_cache(maxsize=1)
def _all_cases(name: str) -> tuple[Any, ...]:
    return tuple(case for dtype in DTYPES for case in cases(name, dtype))


def cases(name: str, dtype: torch.dtype) -> Iterator[tuple[Callable[..., Any], list[torch.Tensor], str]]:
    """For each sample of the op, and of its in-place form: a function, its tensors and a description."""
    op = OPS[name]
    if dtype not in op.supported_dtypes("cpu"):
        return
    plain, in_place = _UNSEEDED.get(name, (op.op, op.inplace_variant))
    torch.manual_seed(0)
    random.seed(0)
    for sample in op.sample_inputs("cpu", dtype, set_seed=False):
        leaves, spec = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
        for variant in [plain, *[in_place] * bool(in_place and not sample.broadcasts_input)]:

            def function(*tensors: torch.Tensor, call: Any = (variant, leaves, spec)) -> Any:
                given = iter(tensors)
                filled = [next(given) if torch.is_tensor(leaf) else leaf for leaf in call[1]]
                first, args, kwargs = pytree.tree_unflatten(filled, call[2])
                return call[0](first, *args, **kwargs)

            form = "" if variant is plain else " in place"
            yield function, [x for x in leaves if torch.is_tensor(x)], f"{dtype}{form} {sample.summary()}"


def check(name: str, function: Callable[..., Any], tensors: list[torch.Tensor], device: str) -> bool:
    """Raises if the results, or the inputs afterwards, differ. False if eager itself rejects the sample."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of deprecated forms
        try:
            with _StableSorts():
                expected = _outcome(function, tensors)
        except RuntimeError:  # such as a float result written in place to integers
            return False
        ours = _outcome(tc.compile(function, device), tensors)
        assert len(ours) == len(expected)
        if name == "topk":  # eager may give any of equal values, in any order if not sorted
            ours[:2], expected[:2] = (_chosen(*x[:2], tensors[0]) for x in (ours, expected))
        for number, (got, eager) in enumerate(zip(ours, expected, strict=True)):
            rtol, atol = TOLERANCES.get(getattr(eager, "dtype", None), (None, None))
            try:
                torch.testing.assert_close(got, eager, rtol=rtol, atol=atol, equal_nan=True)
            except AssertionError:
                if rtol is None or not _is_as_accurate(
                    got, eager, _exact(function, tensors)[number], rtol, atol
                ):
                    raise
    return True


class _StableSorts(TorchFunctionMode):
    """Unless asked, eager leaves equal values in any order. Ours is always the stable one."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.sort, torch.argsort):
            options = dict(zip(("dim", "descending"), args[1:], strict=False)) | (kwargs or {})
            return func(args[0], **options | {"stable": True})
        return func(*args, **kwargs or {})


def _outcome(function: Callable[..., Any], tensors: list[torch.Tensor]) -> list[Any]:
    copies = [_copy(x) for x in tensors]
    return [*pytree.tree_leaves(function(*copies)), *copies]


def _copy(x: torch.Tensor) -> torch.Tensor:
    """With the same strides and offset."""
    if x.layout != torch.strided:
        return x.clone()
    return x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())


def _exact(function: Callable[..., Any], tensors: list[torch.Tensor]) -> list[Any]:
    return _outcome(function, [x.double() if x.is_floating_point() else x for x in tensors])


def _is_as_accurate(got: Any, eager: Any, exact: Any, rtol: float, atol: float) -> bool:
    """Sums in another order differ from eager's. Then float64 judges: at most twice eager's worst error."""
    if (got.shape, got.dtype) != (eager.shape, eager.dtype):
        return False
    worst = (eager.double() - exact).abs().nan_to_num(0, 0).max().item()
    return torch.allclose(got.double(), exact.double(), rtol, atol + 2 * worst, equal_nan=True)


def _chosen(values: torch.Tensor, indices: torch.Tensor, source: torch.Tensor) -> list[torch.Tensor]:
    """The values as a set, and whether along some axis the indices are distinct and lead to them."""
    x, found, places = (torch.atleast_1d(t) for t in (source, values, indices))
    axes = [a for a in range(x.ndim) if places.max() < x.shape[a] and x.gather(a, places).equal(found)]
    return [
        values.flatten().sort().values,
        torch.tensor(any(places.sort(a).values.diff(dim=a).all() for a in axes)),
    ]
