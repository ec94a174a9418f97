import collections
import os

import pytest

pytest_plugins = ["pytester"]


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Tests never read or fill the user's cache."""
    os.environ["TIRX_CUDA_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="run the slow suites too")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(config, items):
    counts = collections.Counter()
    for item in items:
        device = item.callspec.params.get("tirx_device") if hasattr(item, "callspec") else None
        if device == "cuda" and not config.getoption("--tirx-device"):
            item.add_marker("gpu")
        is_quick = not (item.get_closest_marker("slow") or item.get_closest_marker("gpu"))
        if is_quick and (sampled := item.get_closest_marker("sampled")):
            if counts[item.function] % sampled.args[0]:
                item.add_marker("slow")
            counts[item.function] += 1


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("slow; pass --slow")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("torch sees no GPU")
