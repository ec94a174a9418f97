"""`--tirx-emulate`, which runs a whole suite inside `emulate`, and the `tirx_device` fixture.

With the fixture one test runs in the emulator everywhere, and on a GPU where there is one.
"""

import contextlib
import os
from typing import Any

import pytest

import tirx_cuda

_TORCH_DEVICES = {"emulator": "cpu", "cuda": "cuda"}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--tirx-device",
        choices=list(_TORCH_DEVICES),
        help="run tests that use the tirx_device fixture only here; with cuda, a missing GPU is a failure",
    )
    parser.addoption(
        "--tirx-emulate",
        action="store_true",
        help="run the suite with an emulated GPU, as tirx-cuda emulate does",
    )
    parser.addoption("--tirx-arch", metavar="ARCH", help="the same, with this GPU, such as sm_100a")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest may already ask whether there is a GPU."""
    options = early_config.known_args_namespace
    arch = options.tirx_arch or os.environ.get("TIRX_CUDA_EMULATE")  # which `tirx-cuda emulate` sets
    if options.tirx_emulate or arch:
        block = contextlib.ExitStack()
        try:
            block.enter_context(tirx_cuda.emulate(arch))
        except tirx_cuda.ArchError as error:
            raise pytest.UsageError(str(error)) from None
        early_config.add_cleanup(block.close)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "tirx_device" in metafunc.fixturenames:
        chosen = metafunc.config.getoption("--tirx-device")
        metafunc.parametrize("tirx_device", [chosen] if chosen else list(_TORCH_DEVICES), indirect=True)


@pytest.fixture
def tirx_device(request: pytest.FixtureRequest) -> Any:
    """The `torch.device` to put a kernel's tensors on."""
    import torch

    if request.param == "cuda" and not torch.cuda.is_available():
        (pytest.fail if request.config.getoption("--tirx-device") else pytest.skip)("torch sees no GPU")
    return torch.device(_TORCH_DEVICES[request.param])
