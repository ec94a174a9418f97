import pytest
import torch

import tirx_cuda as tc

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


@pytest.mark.parametrize(
    ("option", "capability"), [("--tirx-emulate", (9, 0)), ("--tirx-arch=sm_86", (8, 6))]
)
@pytest.mark.skipif(torch.cuda.is_available(), reason="checks that there is no GPU afterwards")
def test_a_suite_that_was_written_for_a_gpu(pytester, option, capability):
    with tc.emulate():  # pytester forgets the modules that its run imports, and TVM's load only once
        pass
    pytester.makeconftest("import torch; assert torch.cuda.is_available()")
    pytester.makepyfile(f"""
        import torch

        def test_it():
            assert (torch.cuda.get_device_capability(), torch.ones(1).cuda().is_cuda) == ({capability}, True)
    """)
    pytester.runpytest_inprocess(option).assert_outcomes(passed=1)
    assert not torch.cuda.is_available()
    assert "unknown architecture" in pytester.runpytest_inprocess("--tirx-arch=h100").stderr.str()
