"""Watches the kernels that are called on CPU tensors, for benchmarks and tests that look inside them."""

import contextlib
from unittest import mock

import tirx_cuda as tc


@contextlib.contextmanager
def kernels_used(on_arguments=lambda args: None):
    used, call = [], tc.Kernel.__call__

    def watched(kernel, *args):
        used.append(kernel)
        on_arguments(args)
        return call(kernel, *args)

    with mock.patch.object(tc.Kernel, "__call__", watched):
        yield used
