"""`gated_delta_rule` and `mamba_update` against float64, with the sanitizers on."""

import pytest
import torch
import torch.nn.functional as F

import tirx_cuda as tc
from tests.kernels.support import held_to_standard
from tirx_cuda.kernels import gated_delta_rule, mamba_update


def delta_inputs(*tokens, slots=2, sizes=(20, 64), device="cpu"):
    torch.manual_seed(0)
    q, k = F.normalize(torch.randn(2, *tokens, 2, sizes[1]), dim=-1).bfloat16()
    v, (a, b) = torch.randn(*tokens, 4, sizes[0]).bfloat16(), torch.randn(2, *tokens, 4).bfloat16()
    return [x.to(device) for x in (torch.randn(slots, 4, *sizes), q, k, v, a, b, *torch.randn(2, 4))]


def delta(state, *inputs):
    """For one sequence: the state after each token, and the results."""
    state, *by_token, a_log, bias = (x.double() for x in (state, *inputs))
    states, results = [], []
    for q, k, v, a, b in zip(*by_token, strict=True):
        q, k = (x.repeat_interleave(2, 0)[..., None] for x in (q, k))
        state = state * (-a_log.exp() * F.softplus(a + bias)).exp().view(-1, 1, 1)
        states.append(state := state + b.sigmoid().view(-1, 1, 1) * (v[..., None] - state @ k) @ k.mT)
        results.append((state @ q)[..., 0] * q.shape[1] ** -0.5)
    return torch.stack(states).float(), torch.stack(results).bfloat16()


@pytest.mark.parametrize(("tokens", "sizes"), [(1, (128, 128)), (3, (20, 64))])
def test_the_delta_rule_is_one_launch_and_may_work_in_place(tokens, sizes, tirx_device):
    state, *inputs = delta_inputs(2, tokens, sizes=sizes, device=tirx_device)
    expected = [delta(state[n], *(x[n] for x in inputs[:5]), *inputs[5:]) for n in range(2)]
    states, results = map(torch.stack, zip(*expected, strict=True))
    with held_to_standard(1) as (profiles, _):
        torch.testing.assert_close(gated_delta_rule(state, *inputs, every_state=True), (states, results))
        torch.testing.assert_close(gated_delta_rule(state, *inputs, out=state)[1], results)
    torch.testing.assert_close(state, states[:, -1])
    assert len(profiles) == 2 * (not state.is_cuda)


def test_ragged_sequences_in_a_pool_of_states():
    state, *inputs = delta_inputs(9, slots=4)
    indptr, indices = torch.tensor([1, 4, 4, 6, 8]), torch.tensor([2, 0, -1, 3], dtype=torch.int32)
    expected, results = state.clone(), torch.zeros_like(inputs[2])
    for slot, own in (2, slice(1, 4)), (3, slice(6, 8)):
        states, results[own] = delta(state[slot], *(x[own] for x in inputs[:5]), *inputs[5:])
        expected[slot] = states[-1]
    with held_to_standard(2):
        torch.testing.assert_close(
            gated_delta_rule(state, *inputs, indptr=indptr, indices=indices), (expected, results)
        )
        gated_delta_rule(
            state, *inputs, indptr=torch.tensor([-5, 2**40]), indices=torch.tensor([2**32]), out=expected
        )
    assert torch.equal(expected, state)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_mamba(dtype, tirx_device):
    shapes = [(4, 4, 16, 32), (3, 4, 16), (3, 4, 16), (4, 1, 1), (3, 2, 32), (3, 2, 32), (4, 16), (4, 1)]
    torch.manual_seed(0)
    state, x, dt, a, b, c, d, bias = (torch.randn(shape).to(tirx_device, dtype) for shape in shapes)
    dt[0, 0, 0], a, indices = (
        100,
        -a.abs().expand(state.shape[1:]),
        torch.tensor([3, -1, 0], device=tirx_device),
    )
    step = F.softplus(dt.double() + bias)[..., None]
    new = state[indices] * (a * step).exp() + step * x[..., None] * b.repeat_interleave(2, 1)[:, :, None]
    results = (new @ c.double().repeat_interleave(2, 1)[..., None])[..., 0] + d.double() * x
    results[1], expected = 0, state.index_put([indices[::2]], new[::2].to(dtype))
    with held_to_standard(3):
        found = mamba_update(state, x, dt, a, b, c, d, bias.expand(4, 16), indices=indices, out=state)
    assert found[0] is state
    torch.testing.assert_close(
        found, (expected, results.to(dtype)), atol=1e-4, rtol=1e-2 if dtype == torch.bfloat16 else 1e-5
    )


@pytest.mark.parametrize(
    ("place", "change", "message"),
    [
        (0, lambda x: x[:1], "state does not fit"),
        (0, lambda x: x[0], "have 4 axes"),
        (2, lambda x: x[..., :32], "k does not fit"),
        (4, lambda x: x.long(), "a is int64"),
        (6, lambda x: None, "A_log must be a torch tensor"),
    ],
)
def test_what_they_cannot_do_is_refused(place, change, message):
    args = delta_inputs(2, 1)
    args[place] = change(args[place])
    with pytest.raises(tc.LaunchError, match=f"^gated_delta_rule: .*{message}"):
        gated_delta_rule(*args)
