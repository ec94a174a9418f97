"""Add a GPU instruction to TVM with one decorator, and check the kernel with no GPU."""

from tirx_cuda.errors import Error

__all__ = ["Error"]
