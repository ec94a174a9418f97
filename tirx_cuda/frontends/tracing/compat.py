"""The uses of torch's private interfaces, which move between releases. Dynamo's are in dynamo.py."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import fx
from torch._decomp import decomposition_table
from torch._ops import HigherOrderOperator
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from tirx_cuda.frontends import origin

__all__ = ["FakeTensor", "HigherOrderOperator", "TorchDispatchMode", "decomposition_table", "pytree"]

# What an op on stand-ins raises if it needs their values, and if torch cannot say what it would give.
DependsOnValues = fake_tensor.DataDependentOutputException
ON_VALUES = (DependsOnValues, fake_tensor.DynamicOutputShapeException)
UNSUPPORTED = (fake_tensor.UnsupportedOperatorException, NotImplementedError)

set_grad_enabled = torch._C._set_grad_enabled  # as Dynamo's graphs call it
is_any_autocast_enabled = torch._C._is_any_autocast_enabled

# Torch would log an error in the user's shapes, with its own traceback, before raising it.
fake_tensor.log.addFilter(lambda _: not origin.is_replaying())


def fake_mode() -> AbstractContextManager[Any]:
    """Inside it, new tensors are stand-ins."""
    return fake_tensor.FakeTensorMode(allow_fallback_kernels=False)


def without_view_tracking() -> AbstractContextManager[Any]:
    """Even in inference mode, torch would tie a view of a real tensor to its base, and fail on a stand-in."""
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView))


def is_literal(tensor: torch.Tensor) -> bool:
    """Whether it is a stand-in whose one value torch knows."""
    return getattr(tensor, "constant", None) is not None


def outside_modes() -> AbstractContextManager[Any]:
    return _disable_current_modes()


def address_of(tensor: torch.Tensor) -> int:
    """Unseen by a `TorchFunctionMode`."""
    with torch._C.DisableTorchFunction():
        return tensor.data_ptr()


def storage_key(tensor: torch.Tensor) -> object:
    """Equal for tensors that share a storage, and never reused for another."""
    return StorageWeakRef(tensor.untyped_storage())  # type: ignore[no-untyped-call]


def schema_of(op: Any) -> Any:
    return op._schema


def schemas_of(overloads: Any) -> Any:
    return overloads._schemas.values()


def is_composite(op: Any) -> bool:
    """Whether `op.decompose` gives it in terms of other ops."""
    return bool(op._can_decompose())


def example_of(node: fx.Node) -> Any:
    """Dynamo's stand-ins for a node's value."""
    return node.meta.get("example_value")


def is_number_as_tensor(placeholder: fx.Node) -> bool:
    """Dynamo passes a float that changes as a tensor."""
    return bool(getattr(placeholder.meta.get("grapharg"), "pass_arg_as_tensor", False))
