import contextlib

import tirx_cuda as tc
from scripts.launched import kernels_used

ARCHS = ["sm_80", "sm_89", "sm_90a", "sm_100a", "sm_120"]


@contextlib.contextmanager
def held_to_standard(seed=None):
    """Every kernel launched inside has no spills, no bank conflicts and no complaint from ptxas."""
    with tc.emulator.record() as profiles, kernels_used() as kernels, tc.emulator.options(seed=seed):
        yield profiles, kernels
    for kernel in kernels:
        assert kernel.resources.spill_bytes == kernel.resources.stack_bytes == 0, kernel.resources
        # With fewer registers at launch, `setmaxnreg` would wait for ever for those it asks for.
        resources = kernel.resources
        assert "setmaxnreg" not in kernel.ptx or resources.registers == 65536 // resources.threads // 8 * 8
        assert not any(word in kernel._program.log for word in ("serializ", "ignored", "Performance Loss"))
    assert sum(profile.shared_bank_conflicts for profile in profiles) == 0
