"""`torch.compile(backend="tirx_cuda")`. Any op that is left to torch is a warning, and so here an error."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tirx_cuda as tc
from scripts import bench_models
from tests.frontends.tracing.support import agrees, seeded  # noqa: F401
from tests.support import run_python
from tirx_cuda import emulator

pytestmark = pytest.mark.filterwarnings("error:tirx_cuda leaves")


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()


def compiled(function, device="interpreter", **options):
    return torch.compile(function, backend="tirx_cuda", options={"device": device}, **options)


@pytest.mark.slow
def test_torch_finds_it_with_no_import(tmp_path):
    code = """
        import torch
        print(torch.compile(lambda x: x.exp().sum(), backend="tirx_cuda")(torch.zeros(5)).item())
    """
    assert run_python(tmp_path, code) == "5.0\n"


def test_changing_sizes_and_numbers_build_one_kernel():
    def function(x, scale):
        return F.silu(x * scale).view(x.shape[0], 2, -1)

    ours = torch.compile(function, backend="tirx_cuda", options={"device": "emulator", "arch": "sm_80"})
    with emulator.record() as profiles:
        for rows, scale in ((2, 1.5), (3, 2.5), (5, 3.5), (7, 4.5)):
            agrees(function, torch.randn(rows, 16), scale, compiled=ours)
    assert len(profiles) == 4
    (ptx,) = {profile.ptx for profile in profiles}
    assert ".target sm_80" in ptx


def test_what_is_left_to_torch_is_reported_once_and_the_rest_is_ours():
    def function(x):
        y = x.mul_(2).exp().T
        z = torch.lgamma(y)
        x.add_(1)
        return z + y

    ours, line = compiled(function, "emulator"), function.__code__.co_firstlineno + 2
    with pytest.warns(UserWarning, match=f"leaves lgamma at {__file__}:{line} to torch") as caught:
        agrees(function, torch.rand(3, 3), compiled=ours)
    assert len(caught) == 1
    with emulator.record() as profiles:
        agrees(function, torch.rand(3, 3), compiled=ours)
    assert len(profiles) >= 2


def under_modes(x):
    with torch.no_grad(), torch.autocast("cpu"):
        y = (x @ x).float().lgamma() @ x
    return y, x @ x


@pytest.mark.parametrize(
    "function",
    [
        under_modes,
        lambda x: torch.view_as_real(torch.view_as_complex((x + 1).view(4, 2, 2)) * 1j).exp(),
        lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * 2,)) + 1,
        lambda x: (x * 2)[x > 0.5].exp(),
        lambda x: x + torch.linalg.qr(x * 2).R.abs(),
    ],
)
def test_graphs_that_must_be_split(function):
    ours = compiled(function, fullgraph=True)
    with pytest.warns(UserWarning, match="tirx_cuda leaves"):
        agrees(function, torch.rand(4, 4) + 0.2, compiled=ours)
    agrees(function, torch.rand(4, 4) + 0.2, compiled=ours)
    assert torch.is_grad_enabled()
    assert not torch.is_autocast_enabled("cpu")


def test_a_branch_on_data_is_dynamo_s_graph_break():
    def function(x):
        y = x.exp()
        return y + 1 if y.sum() > 4 else y - 1

    ours = compiled(function)
    for x in (torch.ones(3), torch.zeros(3)):
        agrees(function, x, compiled=ours)


def test_parameters_are_read_afresh():
    module = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))
    ours = compiled(module)
    for _ in range(2):
        module[0].weight = nn.Parameter(torch.randn(4, 4))
        agrees(module, torch.randn(2, 4), compiled=ours)
    with torch.inference_mode():
        agrees(module, torch.randn(2, 4), compiled=ours)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"options": {"devise": "cpu"}}, "not devise"),
        ({"options": {"device": "tpu"}}, "no device 'tpu'"),
        ({"mode": "max-autotune"}, "not a mode"),
    ],
)
def test_bad_options(keywords, message):
    with pytest.raises(Exception, match=message) as caught:
        torch.compile(lambda x: x + 1, backend="tirx_cuda", **keywords)(torch.ones(1))
    assert isinstance(caught.value.inner_exception, tc.Error)


@pytest.mark.slow
@pytest.mark.parametrize("name", bench_models.MODELS)
@pytest.mark.parametrize(
    ("device", "dtype", "attention"), [("cpu", torch.float32, "sdpa"), ("emulator", torch.float16, "eager")]
)
def test_a_transformer_gives_eager_s_logits(name, device, dtype, attention):
    model, ids = bench_models.model(name, 2, dtype, attention), bench_models.tokens()
    with torch.no_grad(), emulator.record() as profiles:
        logits = compiled(model, device, fullgraph=True)(ids).logits
        eager, exact = model(ids).logits, model.double()(ids).logits
    assert logits.dtype == dtype
    assert (logits - exact).abs().max() <= max(2 * (eager - exact).abs().max(), 1e-5)
    assert sum("attention" in profile.entry for profile in profiles) == 2 * (device == "emulator")
