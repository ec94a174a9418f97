"""Seeded random programs agree with torch on every device, fused and unfused."""

import pytest

from tests.devices.programs import check_program

QUICK = {"interpreter": 120, "cpu": 6, "emulator": 3, "cuda": 40}
SLOW = {"interpreter": 480, "cpu": 24, "emulator": 12}


def seeds():
    for device, count in QUICK.items():
        yield pytest.param(device, range(count), marks=[pytest.mark.gpu] * (device == "cuda"), id=device)
    for device, count in SLOW.items():
        for part in range(4):
            chosen = range(QUICK[device] + part, QUICK[device] + count, 4)
            yield pytest.param(device, chosen, marks=pytest.mark.slow, id=f"{device}-more{part}")


@pytest.mark.sampled(7)
@pytest.mark.parametrize("fuse", [True, False], ids=["fused", "unfused"])
@pytest.mark.parametrize(("device", "chosen"), list(seeds()))
def test_random_programs_agree_with_torch(device, chosen, fuse):
    for seed in chosen if fuse else chosen[::2]:
        check_program(seed, device, fuse)
