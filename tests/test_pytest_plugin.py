import pytest
import torch

TEST = """
def test_device(tirx_device, request):
    assert tirx_device.type == ("cpu" if "emulator" in request.node.name else "cuda")

def test_unrelated():
    assert True
"""


@pytest.mark.skipif(torch.cuda.is_available(), reason="checks what happens with no GPU")
@pytest.mark.parametrize(
    ("options", "outcomes"),
    [
        ([], {"passed": 2, "skipped": 1}),
        (["--tirx-device=emulator"], {"passed": 2}),
        (["--tirx-device=cuda"], {"passed": 1, "errors": 1}),
    ],
)
def test_one_test_for_the_emulator_and_the_gpu(pytester, options, outcomes):
    pytester.makepyfile(TEST)
    pytester.runpytest_inprocess(*options).assert_outcomes(**outcomes)
