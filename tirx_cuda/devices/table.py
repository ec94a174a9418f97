"""Devices by name."""

import functools

import torch

from tirx_cuda.arch import Arch
from tirx_cuda.devices.device import Device
from tirx_cuda.errors import DeviceError, GraphError
from tirx_cuda.runtime import allocations, gpu

DEVICES = ("interpreter", "cpu", "emulator", "cuda")


def device_for(name: str | torch.device, arch: str | None = None) -> Device:
    """`arch` is by default that of the GPU present, or else sm_90a."""
    kind, colon, index = str(name).partition(":")
    if kind not in DEVICES or (colon and not (kind == "cuda" and index.isdecimal())):
        raise GraphError(f"there is no device {name!r}; choose one of {', '.join(DEVICES)}")
    number = None
    if gpu.emulated and (str(name) in ("cuda", "cuda:0") or name is allocations.DEVICE):
        kind = "emulator"
    if kind == "cuda":
        if int(index or 0) >= torch.cuda.device_count():
            raise DeviceError(
                f"torch sees no GPU for {name}; the device 'emulator' runs the same kernels without one"
            )
        number = int(index) if index else torch.cuda.current_device()
    return _device(kind, gpu.target_arch(arch, number), number, arch is None and number is None)


def emulator_for(device: Device) -> Device:
    """What runs a user's PTX on this device's memory."""
    if device.name in ("emulator", "cuda"):
        return device
    return _device("emulator", device.arch, None, device.has_any_arch)


@functools.cache
def _device(kind: str, arch: Arch, number: int | None, has_any_arch: bool) -> Device:
    device = _new_device(kind, arch, number)
    device.has_any_arch = has_any_arch
    return device


def _new_device(kind: str, arch: Arch, number: int | None) -> Device:
    if kind == "cpu":
        from tirx_cuda.devices.cpu.device import Cpu

        return Cpu(arch)
    from tirx_cuda.devices.gpu import Gpu, abilities_of
    from tirx_cuda.devices.interpreter import Interpreter

    return Interpreter(arch, abilities_of(arch)) if kind == "interpreter" else Gpu(arch, number)
