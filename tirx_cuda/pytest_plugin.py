"""The `tirx_device` fixture: one test runs in the emulator everywhere, and on a GPU where there is one."""

from typing import Any

import pytest

_TORCH_DEVICES = {"emulator": "cpu", "cuda": "cuda"}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--tirx-device",
        choices=list(_TORCH_DEVICES),
        help="run tests that use the tirx_device fixture only here; with cuda, a missing GPU is a failure",
    )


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
