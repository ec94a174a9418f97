"""Attention, dense and sparse, and the kernels around it."""

import math
from types import SimpleNamespace

import torch
import torch.nn.functional as F

from scripts.survey.cases import case, compiled


def attend(q, k, v, scale, allowed=None):
    """Of (..., tokens, dim). Gives the result and the log-sum-exp."""
    scores = q.float() @ k.float().mT * scale
    if allowed is not None:
        scores = scores.masked_fill(~allowed, -math.inf)
    return scores.softmax(-1) @ v.float(), scores.logsumexp(-1)


def _causal(tokens):
    return torch.ones(tokens, tokens, dtype=torch.bool).tril()


@case("flash_attention4", seq_len=512, num_qo_heads=2, num_kv_heads=1, is_causal=True)
def forward(m, config):
    tokens = config.pop("seq_len")
    config |= {"seq_len_q": tokens, "seq_len_kv": tokens}
    q, k, v = (torch.randn(1, tokens, heads, 128, device="cuda").half() for heads in (2, 1, 1))
    out = torch.empty_like(q)
    m._build_launch(compiled(m, {**config, "seq_len": tokens}), q, k, v, out, **config)()
    yield out.transpose(1, 2), attend(*(x.transpose(1, 2) for x in (q, k, v)), 128**-0.5, _causal(tokens))[0]


@case("flash_attention_backward_sm100", seq_len=256, num_heads=1)
def backward(m, config):
    tokens, scale = config["seq_len"], 128**-0.5
    data = {name: torch.randn(1, tokens, 1, 128, device="cuda").half() for name in ("Q", "K", "V", "dO")}
    leaves = [data[name][0, :, 0].float().requires_grad_() for name in "QKV"]
    out, lse = attend(*leaves, scale, _causal(tokens))
    data |= {f"d{name}": torch.empty_like(data[name]) for name in "QKV"}
    data |= {"O": out.detach().half()[None, :, None], "LSE": lse.detach()[None, None]}
    m.setup(data | {"causal": True, "softmax_scale": scale}, 1, 1, tokens, 128)
    expected = torch.autograd.grad(out, leaves, data["dO"][0, :, 0].float())
    yield from zip((data["dQ"], data["dK"], data["dV"]), expected, strict=True)


@case("mla_dsv4_multishape", "decode_h8_swa512_swa128_bf16_hnd")
@case("msa_decode_multishape", "boundary_decode")
@case(
    "msa_prefill_multishape",
    "flat_bf16",
    seqlen_q=64,
    seqlen_kv=1024,
    num_qo_heads=16,
    num_kv_heads=1,
    topk=4,
)
@case("vsa_multishape", "bsr_blk64_s1024_topk4", seq_len=512, num_heads=1)
def sparse(m, config):
    data = m.prepare_data(**config)
    (getattr(m, "_launch_state", None) or m._launch)(data)()
    yield data["output"], m._reference_output(data)


@case("flash_mla_sparse_fwd", s_q=1, s_kv=512, topk=128, d_qk=576)
@case("sparse_flashmla_prefill_head64_phase1", s_q=2, s_kv=512, topk=256)
@case("sparse_flashmla_prefill_head128_phase1", s_q=1, s_kv=512, topk=256)
@case("sparse_flashmla_prefill_head128_small_topk_phase1", s_q=2, s_kv=512, topk=128)
def latent_prefill(m, config):
    m = m._select_impl(**config)[1] if hasattr(m, "_select_impl") else m
    data = m.prepare_data(**config)
    compiled(m, config)(*m._tirx_args(data))
    yield from zip(
        (data["out"], data["max_logits"], data["lse"]), m._reference_sparse_prefill(data), strict=True
    )


@case("cudnn_sm100_bsa_forward_blk128", "c_bf16_d128_mha_sq1", seqlen_q=130, num_q_heads=1, num_kv_heads=1)
@case("cudnn_sm100_bsa_forward_combine_blk64", "b1_h1_sq17_s3")
def block_sparse_with_oracle(m, config):
    data = m.prepare_data(**config)
    m._tirx_launch(compiled(m, config), data)()
    yield from zip((data["tirx"]["out"], data["tirx"]["lse"]), m._oracle(data), strict=True)


def _attend_blocks(q, k, v, chosen, size):
    allowed = F.one_hot(chosen.long(), -(-k.shape[2] // size)).any(-2)
    allowed = allowed.repeat_interleave(size, -1).repeat_interleave(size, -2)[..., : q.shape[2], : k.shape[2]]
    out, lse = attend(q, k, v, q.shape[3] ** -0.5, allowed)
    return out.to(q.dtype), lse


@case("cudnn_sm100_bsa_forward_blk64", "b1_h1_sq1_skv256_kv2", seqlen_q=128, seqlen_kv=320, use_clc=True)
def block_sparse(m, config):
    data = m.prepare_data(**config)
    m._data.tirx_launch(compiled(m, config), data)()
    given = data["inputs"]
    expected = _attend_blocks(given["q"], given["k"], given["v"], given["block_index"], 64)
    yield from zip((data["tirx"]["out"], data["tirx"]["lse"]), expected, strict=True)


@case("cudnn_sm100_bsa_backward_blk128", "c05", seqlen_q=200)
@case("cudnn_sm100_bsa_backward_blk64", "c05", seqlen_q=150)
def block_sparse_backward(m, config):
    def forward(q, k, v, chosen, *_, **__):
        return _attend_blocks(q, k, v, chosen, 64 if "has_block_sizes" in config else 128)

    def queries_by_key(chosen, _, blocks, **__):
        edges = F.one_hot(chosen[0, 0].long(), blocks).any(1).T
        return F.pad(edges.sum(1).cumsum(0), (1, 0)).int(), edges.nonzero()[:, 1].int(), 1, blocks

    m._data.load_reference_module = lambda _: SimpleNamespace(
        bsa_attn_fwd=forward, bsa_attn_fwd_blk64_cutedsl=forward, _build_bucketed_k2q_csr=queries_by_key
    )
    data = m.prepare_data(**config)
    m._data.tirx_launch(compiled(m, config), data)()
    expected = m._data._analytic_oracle(data)
    yield from ((data["tirx"][name], expected[name]) for name in ("dq", "dk", "dv"))


@case("cudnn_sm100_dsa_sparse_attention_backward", seqlen_q=2, seqlen_kv=256, max_topk=128)
def top_k_backward(m, config):
    data = m.prepare_data(**config)
    m._data.tirx_launch(compiled(m, config), data)()
    given = data["inputs"]
    leaves = [given[name].float().requires_grad_() for name in ("q", "kv", "attn_sink")]
    out, _ = m._data.reference_forward(
        *leaves, given["topk_idxs"], given["topk_length"], given["softmax_scale"]
    )
    expected = torch.autograd.grad(out, leaves, given["dout"].float())
    yield from zip((data["tirx"][name] for name in ("dq", "dkv", "d_sink")), expected, strict=True)


@case("cudnn_sm100_csa_compressor_fwd", seq_lens=(32,), head_dim=128, coff=1)
def compressor(m, config):
    data = m.prepare_data(**config)
    m._launch(compiled(m, config), data)
    kv, score, position = (data[name].float().view(-1, 4, 128) for name in ("kv", "score", "ape"))
    yield data["out"], ((score + position).softmax(1) * kv).sum(1)


@case("merge_state", seq_len=5, num_heads=4, head_dim=128)
def merge(m, config):
    v_a, s_a, v_b, s_b = m.prepare_data(**config)
    v, s = torch.empty_like(v_a), torch.empty_like(s_a)
    compiled(m, config)(*m._kernel_args(v_a, s_a, v_b, s_b, v, s))
    total = torch.logaddexp2(s_a, s_b)
    yield v, v_a * torch.exp2(s_a - total)[..., None] + v_b * torch.exp2(s_b - total)[..., None]
    yield s, total, 1e-5


def _msa(m, config):
    data = m.prepare_data(**config)
    if "k_dequantized" in data:  # the package's inputs name the first block of keys in every work item
        data["scheduler_metadata"][:, 5] = data["scheduler_metadata"][:, 1]
    outputs = m.make_outputs(data)
    compiled(m, config)(*m.tirx_args(data, outputs))
    return data, outputs


def _merged(partials, lse, live):
    """MSA's partial results have each 16 columns in the order of a thread's registers."""
    partials = partials.unflatten(-1, (-1, 4, 2, 2)).transpose(-2, -3).flatten(-4)
    lse = lse.where(live, -math.inf)
    weights = lse.softmax(0).nan_to_num()[..., None]
    return (partials.where(live[..., None], 0) * weights).sum(0), lse.logsumexp(0)


_ONE_SEQUENCE = {"batch": 1, "seqlen_q": 256, "seqlen_k": 256, "seqlen_pattern": "uniform"}


@case("msa_sparse_atten_fwd_sm100", "corr_tiny", **_ONE_SEQUENCE)
@case("msa_sparse_atten_fwd_nvfp4_kv_sm100", "corr_tiny", **_ONE_SEQUENCE)
def partial_attention(m, config):
    data, out = _msa(m, config)
    allowed, bounds = torch.zeros(256, 2, dtype=torch.bool), data["k2q_row_ptr"][0]
    for block in range(2):
        allowed[data["k2q_q_indices"][0, bounds[block] : bounds[block + 1]].long(), block] = True
    q, k, v = (data[name][:, 0] for name in ("q", "k_dequantized", "v_dequantized"))
    expected = attend(q, k, v, data["softmax_scale"], allowed.repeat_interleave(128, 1) & _causal(256))
    live = torch.arange(data["topk"])[:, None, None] < data["degrees"]
    yield from zip(_merged(out["o_partial"], out["lse_partial"], live), expected, strict=True)


@case("msa_sparse_atten_fwd_combine_sm100", "corr_tiny", **_ONE_SEQUENCE)
def combine(m, config):
    data, out = _msa(m, config)
    expected = _merged(data["o_partial"], data["lse_partial"], data["live"])
    yield from zip((out["o_out"], out["lse_out"]), expected, strict=True)


@case("msa_sparse_prepare_flat_schedule_sm100", "edge_b1_k512_h1")
def schedule(m, config):
    data, out = _msa(m, config)
    m.assert_schedule_matches(data, out)
    yield out["work_count"], torch.tensor(len(m.expected_work_items(data))), 0


@case("msa_sparse_prepare_fwd_split_atomic_sm100", "edge_b1_k512_h1")
def splits(m, config):
    data, out = _msa(m, config)
    m.assert_split_metadata(data, out)
    yield out["split_counts"], data["degrees"], 0
