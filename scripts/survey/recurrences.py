"""Gated delta rules and Mamba's state update, against a loop over tokens."""

import math
import os
import sys
from types import SimpleNamespace

import torch
import torch.nn.functional as F

from scripts.survey.cases import case, compiled


def delta_rule(q, k, v, gate, beta, state=None, write=None):
    """Of one sequence, as (tokens, heads[, dim]), with `gate` a logarithm and `state` (heads, V, K).

    Gives the result, and the state before each token and after the last.
    """
    heads = v.shape[1]
    q, k = (x.float().repeat_interleave(heads // x.shape[1], 1) for x in (q, k))
    write = beta if write is None else write
    gate, beta, write = (x.float().reshape(len(v), heads, -1) for x in (gate, beta, write))
    states = [torch.zeros(heads, v.shape[2], k.shape[2]) if state is None else state.float()]
    for t in range(len(v)):
        kept = states[-1] * gate[t, :, None].exp()
        change = write[t] * v[t] - (kept * (beta[t] * k[t])[:, None]).sum(-1)
        states.append(kept + change[..., None] * k[t, :, None])
    states = torch.stack(states)
    return (states[1:] * q[:, :, None]).sum(-1) * k.shape[2] ** -0.5, states


def _unit(x):
    return F.normalize(x.float(), dim=-1)


def _bounded(gate, a_log, bias):
    return -5 * torch.sigmoid(a_log.exp()[:, None] * (gate + bias.view(len(a_log), -1)))


def _frost_rule(data):
    given = [data.get("q", data["k"]), data["k"], data["v"], data["gate"], data["beta"]]
    return delta_rule(*given, write=data.get("w"))


_PLAIN = {"seq_lens": (80,), "num_sms": 2}


@case("cudnn_sm100_gdn_prefill_f16")
@case("cudnn_sm100_gdn_recompute_f16")
@case("cudnn_sm100_gdn2_prefill_f16")
@case("cudnn_sm100_gdn2_recompute_f16")
def chunked(m, _):
    config = m._normalized_config({**_PLAIN, "store_final_state": True})
    data = m._prepare_data(config)
    m._tirx_launch(compiled(m, config), data)()
    out, states = _frost_rule(data)
    yield data["tirx"]["final_state"], states[-1], 0.02
    if "q" in data:
        yield data["tirx"]["output"], out, 0.02


@case("cudnn_sm100_gdn_bprop_f16")
@case("cudnn_sm100_gdn2_bprop_f16")
@case("cudnn_sm100_kda_bprop_f16")
def chunked_backward(m, _):
    m._prepare_state_checkpoints = lambda data: None
    config = m._normalized_config({**_PLAIN, "seq_lens": (2 * m._BT,)})
    data = m._prepare_data(config)
    leaves = {name[1:]: data[name[1:]].float().requires_grad_() for name in data["tirx"]}
    out, states = _frost_rule(leaves)
    data["checkpoints"][:2] = states[: -1 : m._BT].detach()
    m._tirx_launch(compiled(m, config), data)()
    expected = torch.autograd.grad(out, list(leaves.values()), data["do"].float())
    yield from zip(data["tirx"].values(), expected, [0.02] * len(leaves), strict=True)


@case("gdn_prefill_sm100", "hq2_hv8", seq_lens=(100,))
def prefill(m, config):
    d = m.prepare_data(**config)
    compiled(m, config)(*m._tirx_args(d))
    out, states = delta_rule(d["q"], d["k"], d["v"], d["gate"].log(), d["beta"], d["initial_state"][0])
    yield from ((d["o"], out), (d["final_state"], states[-1]))


@case("gdn_cp_prefill_sm100", "fp16_q1_k1_v1", seq_lens=(160,), cp_chunk_len=128)
def parallel_prefill(m, config):
    d = m.prepare_data(**config)
    m._launch_chain(d, m._compile_selected(d, **config))
    yield d["output"], delta_rule(d["q"], d["k"], d["v"], d["alpha"].log(), d["beta"])[0]


@case("gdn_decode_bf16_ilp4", "t1_b1_h2_hv4")
@case("gdn_decode_bf16_wide_vec_mtp", "t7_tv32_tail")
@case("gdn_decode_bf16_wide_vec_t1", "b128_h2_hv4_tv64")
@case("gdn_decode_fp32_mtp_warp", "t2_wu256_ilp2")
def decode(m, config):
    d = m.prepare_data(**config)
    m._tirx_executable(d)(*m._tirx_args(d))
    gate = -d["A_log"].exp() * F.softplus(d["a"] + d["dt_bias"])
    for row, slot in enumerate(d["read_indices"].tolist()):
        given = _unit(d["q"][row]), _unit(d["k"][row]), d["v"][row], gate[row], d["b_gate"][row].sigmoid()
        out, states = delta_rule(*given, d["source_state"][slot])
        yield from ((d["tirx_output"][row], out), (d["tirx_state"][slot], states[-1]))


@case("recurrent_kda_decode_grouped", "dec_hv16_b1", pool_size=2)
@case("recurrent_kda_decode_one_warp", "hv16_b8_tr8_lb", pool_size=8)
def kda_decode(m, config):
    d = m.prepare_data(**config)
    compiled(m, config)(*m._tirx_args(d))
    before, after = (d[f"{name}_state_raw"].view(-1, 16, 128, 128) for name in ("initial", "tirx"))
    given = _unit(d["q"]), _unit(d["k"]), d["v"], _bounded(d["g"], d["a_log"], d["dt_bias"]), d["beta"]
    for row in range(config["num_seqs"]):
        out, states = delta_rule(*(x[:, row] for x in given), before[row])
        yield from ((d["tirx_out"][:, row], out), (after[row], states[-1]))


@case("kda_decode_multishape", "t3_b1_hv16")
def kda_speculative(m, config):
    data = m.prepare_data(**config)
    m._launch_state(data)()
    yield from zip((data["output"], data["final_state"]), m._reference_output(data), strict=True)


@case("kda_forward_portfolio_multishape", num_heads=8, seq_lens=(128,))
def kda_forward(m, config):
    os.environ["KDA_GRAPH"], empty = "0", torch.empty
    torch.empty = lambda *args, **options: _aligned(empty(*args, **options))
    d = m.prepare_data(**config)
    # The package's gates saturate tanh.approx, whose allowed error then has one sign and adds up to 7%.
    d["A_log"].zero_(), d["dt_bias"].fill_(-4)
    m.setup(d, 1, 128, 8)()
    given = (
        _unit(d["q"]),
        _unit(d["k"]),
        d["v"],
        _bounded(d["g"], d["A_log"], d["dt_bias"]),
        d["beta"].sigmoid(),
    )
    out, states = delta_rule(*(x[0] for x in given), d["initial_state"][0])
    yield from ((d["output"], out, 0.02), (d["final_state"], states[-1], 0.02))


def _interactions(d):
    """What the forward pass saves of each chunk of 64 tokens. `g` is a running sum, in base 2."""
    q, k, g, beta = (
        d[name][0].float().unflatten(0, (-1, 64)).transpose(1, 2) for name in ("q", "k", "g", "beta")
    )
    keys = (k * torch.exp2(-g)).mT
    qk = (q * torch.exp2(g) @ keys * d["scale"]).tril()
    kk = torch.linalg.inv(torch.eye(64) + (k * torch.exp2(g) @ keys * beta[..., None]).tril(-1))
    return [x.transpose(1, 2).flatten(0, 1)[None].bfloat16().contiguous() for x in (qk, kk)]


@case("kda_backward_packed", "p03", num_qk_heads=2, num_v_heads=2, seq_lens=(128,))
def kda_backward(m, config):
    def running_sums(gate, **_):
        steps.append(gate * math.log(2))
        return gate.unflatten(1, (-1, 64)).cumsum(2).flatten(1, 2)

    steps = []
    sys.modules["fla.ops.utils"] = SimpleNamespace(chunk_local_cumsum=running_sums)
    m._saved_interaction_matrices = _interactions
    d = m.prepare_data(**config)
    m._launcher(d)()
    leaves = [
        x[0].float().requires_grad_() for x in (d["q"], d["k"], d["v"], *steps, d["beta"], d["initial_state"])
    ]
    out, states = delta_rule(*leaves[:5], leaves[5].mT)
    expected = torch.autograd.grad([out, states[-1].mT], leaves, [d["do"][0].float(), d["dht"][0]])
    yield from zip(
        (d[name] for name in ("dq", "dk", "dv", "dg", "db", "dh0")), expected, [0.02] * 6, strict=True
    )


def _mamba(state, x, dt, b, c, a, skip):
    """Of one sequence, as (tokens, heads or groups[, dim])."""
    b, c = (each.float().repeat_interleave(len(a) // each.shape[1], 1) for each in (b, c))
    out = []
    for t, step in enumerate(F.softplus(dt)[..., None, None]):
        state = state * torch.exp(step * a[:, None, None]) + step * x[t, :, :, None] * b[t, :, None]
        out.append((state * c[t, :, None]).sum(-1) + skip[:, None] * x[t])
    return torch.stack(out), state


def _aligned(x):
    """The package insists on a GPU's alignment, and torch gives CPU memory only 64 bytes."""
    if not (isinstance(x, torch.Tensor) and x.is_contiguous()):
        return x
    memory = x.new_empty(x.numel() + 256)
    return memory[-memory.data_ptr() % 256 // x.itemsize :][: x.numel()].view_as(x).copy_(x)


@case("selective_state_update_mtp_horizontal", "b1_h64_d64_s128_t4_r8", nheads=8)
@case("selective_state_update_mtp_simple", "b1_h64_d64_s128_t4_r8", nheads=8)
@case("selective_state_update_mtp_vertical", "b1_h64_d64_s128_t4_r8", nheads=8)
@case("selective_state_update_stp_horizontal", "b1_h64_d64_s128_r8", nheads=8, ngroups=1)
@case("selective_state_update_stp_simple", "b1_h64_d64_s128_r8", nheads=8, ngroups=1)
@case("selective_state_update_stp_vertical", "b1_h64_d64_s128_r8", nheads=8, ngroups=1)
def mamba(m, config):
    if simple := getattr(m, "_simple", None):
        prepare = simple.prepare_data
        simple.prepare_data = lambda **config: {name: _aligned(x) for name, x in prepare(**config).items()}
    d = m.prepare_data(**config)
    compiled(m, config)(*m._tirx_args(d))
    is_several = "tokens" in config
    pool, bias = ("storage", "dt_bias_base") if is_several else ("raw", "bias_base")
    before, after = (
        d[f"{name}_state_{pool}"].view(-1, 8, 64, 128)[int(d["state_indices"])]
        for name in ("initial", "tirx")
    )
    given = d["x"], d["dt_base"] + d[bias], d["matrix_b"], d["matrix_c"]
    expected = _mamba(before, *(x[0] if is_several else x for x in given), d["matrix_a_base"], d["d_base"])
    yield from zip((d["tirx_output"], after), expected, strict=True)
