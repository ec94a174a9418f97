"""Answers pickled launches on stdin with the memory that they leave. It needs only the CUDA driver."""

import contextlib
import ctypes
import functools
import os
import pickle
import re
import sys
from ctypes import byref, c_char_p, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

# From cuda.h.
_MAJOR, _MINOR = 75, 76
_MAX_DYNAMIC_SHARED_SIZE, _NON_PORTABLE_CLUSTER_SIZE_ALLOWED = 8, 14
_CLUSTER_DIMENSION = 4

os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # which may hide the GPU from the tests themselves
_cuda = ctypes.CDLL("libcuda.so.1")


class Attribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_int64), ("value", c_uint * 16))


class Config(ctypes.Structure):
    _fields_ = (
        ("shape_and_shared_bytes", c_uint * 7),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(Attribute)),
        ("attribute_count", c_uint),
    )


def call(name: str, *args: Any) -> None:
    if status := getattr(_cuda, name)(*args):
        raise OSError(f"{name} gave {status}")


def result_of(kind: Any, name: str, *args: Any) -> Any:
    call(name, byref(value := kind()), *args)
    return value


@functools.lru_cache(maxsize=256)
def module(ptx: str, cubin: bytes | None) -> c_void_p:
    """PTX for another GPU is assembled for this one, which fails if it lacks an instruction."""
    own = "sm_{}{}".format(*(result_of(c_uint, "cuDeviceGetAttribute", n, 0).value for n in (_MAJOR, _MINOR)))
    if cubin and re.search(rf"\.target {own}a?\b", ptx):
        return result_of(c_void_p, "cuModuleLoadData", cubin)
    target = own + "a" * (int(own[3:]) >= 90)
    text = re.sub(r"\.version \S+", ".version 9.0", re.sub(r"\.target sm_\w+", f".target {target}", ptx))
    return result_of(c_void_p, "cuModuleLoadData", text.encode())


def encoded(address: int, tiling: dict[str, Any] | None) -> bytes:
    if tiling is None:
        return address.to_bytes(8, "little")
    room = ctypes.create_string_buffer(256)
    place = -(-ctypes.addressof(room) // 128) * 128
    lists = [(c_uint64 * 5)(*tiling[name]) for name in ("dims", "strides")]
    lists += [(c_uint * 5)(*tiling[name]) for name in ("box", "element_strides")]
    first = c_void_p(place), tiling["element"], len(tiling["dims"]), c_void_p(address)
    call(
        "cuTensorMapEncodeTiled",
        *first,
        *lists,
        tiling["interleave"],
        tiling["swizzle"],
        0,
        tiling["fill_nan"],
    )
    return ctypes.string_at(place, 128)


def run(request: dict[str, Any], memory: contextlib.ExitStack) -> dict[str, Any]:
    try:
        loaded = module(request["ptx"], request["cubin"])
    except OSError:
        return {"status": "not for this GPU"}
    function, addresses = result_of(c_void_p, "cuModuleGetFunction", loaded, request["entry"].encode()), []
    for data, skew in request["regions"]:
        start = result_of(c_uint64, "cuMemAlloc_v2", c_size_t(len(data) + skew))
        memory.callback(_cuda.cuMemFree_v2, start)
        addresses.append(start.value + skew)
        call("cuMemcpyHtoD_v2", c_uint64(addresses[-1]), data, c_size_t(len(data)))
    values = [
        x if isinstance(x, bytes) else encoded(addresses[x[0]] + x[1], x[2]) for x in request["parameters"]
    ]
    config = Config((*request["shape"], request["shared_bytes"]))
    call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_SIZE, request["shared_bytes"])
    if request["cluster"]:
        call("cuFuncSetAttribute", function, _NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
        config.attributes = ctypes.pointer(Attribute(_CLUSTER_DIMENSION, request["cluster"]))
        config.attribute_count = 1
    call("cuLaunchKernelEx", byref(config), function, (c_char_p * len(values))(*values), None)
    if status := _cuda.cuCtxSynchronize():
        return {"status": "faulted", "error": status}
    rooms = [ctypes.create_string_buffer(len(data)) for data, _ in request["regions"]]
    for room, address in zip(rooms, addresses, strict=True):
        call("cuMemcpyDtoH_v2", room, c_uint64(address), c_size_t(len(room)))
    return {"status": "ran", "regions": [room.raw for room in rooms]}


def main() -> None:
    call("cuInit", 0)
    call("cuCtxSetCurrent", result_of(c_void_p, "cuDevicePrimaryCtxRetain", 0))
    while sys.stdin.buffer.peek(1):
        try:
            with contextlib.ExitStack() as memory:
                answer = run(pickle.load(sys.stdin.buffer), memory)
        except OSError as error:
            answer = {"status": "refused", "error": str(error)}
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
