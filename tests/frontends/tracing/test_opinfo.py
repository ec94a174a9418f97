"""A seeded few of torch's samples for each op that we claim. `python -m scripts.torch_ops` runs them all."""

import pytest
import torch

from scripts.torch_ops import page
from scripts.torch_ops.claims import CLAIMED, REFUSED


@pytest.fixture(scope="module")
def samples():
    from scripts.torch_ops import samples  # which takes torch several seconds

    return samples


@pytest.mark.slow
@pytest.mark.parametrize("name", CLAIMED)
def test_samples_pass(samples, name):
    assert samples.run(name, "cpu", enough=1)["passed"]  # each builds its own kernels
    assert samples.run(name, "interpreter", enough=3, seed=1)["passed"]


@pytest.mark.slow
@pytest.mark.parametrize("wrong", [lambda x: x * 1.001, lambda x: x.double(), lambda x: x.mul_(2) / 2])
def test_a_wrong_result_or_a_changed_input_fails(samples, monkeypatch, wrong):
    monkeypatch.setattr(samples.tc, "compile", lambda *_: wrong)
    with pytest.raises(AssertionError):
        samples.check("clone", torch.clone, [torch.arange(5.0)], "cpu")


def test_the_page_is_fresh():
    assert page.PAGE.read_text() == page.render(), "run: python -m scripts.torch_ops.page"
    assert len(set(CLAIMED)) == len(CLAIMED)
    assert set(REFUSED) <= set(CLAIMED)
