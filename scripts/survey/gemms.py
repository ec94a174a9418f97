"""Matrix products. Where the package's inputs are sparse or constant, random ones replace them."""

import ctypes
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from cuda.bindings import driver

from scripts.survey.cases import case, compiled
from scripts.survey.formats import (
    E4M3,
    block_maxima,
    from_e4m3,
    from_e8m0,
    from_fp4,
    from_tiles,
    random_bytes,
    scaled,
    to_fp4,
    to_words,
)

_DENSE = "cudnn_sm100_dense_blockscaled_gemm_persistent"


@case("fp16_bf16_gemm", M=512, N=512, K=384)
def plain(m, config):
    a, b, c = m.prepare_data(**config)
    compiled(m, config)(a, b, c)
    yield c, a.float() @ b.float().T


@case("nvfp4_gemm", M=256, N=512, K=512)
def nvfp4(m, config):
    m._DEFAULTS["SM_COUNT"] = 4
    rows, columns, depth = config.values()
    a, b = (random_bytes(n, depth // 2) for n in (rows, columns))
    sa, sb = (random_bytes(n, depth // 16, low=40, high=64) for n in (rows, columns))
    out = torch.empty(rows, columns, dtype=torch.bfloat16, device="cuda")
    m._compile_executable(**config)(a, b, sa, sb, torch.tensor([0.5], device="cuda"), out)
    a, b = (scaled(from_fp4(x), from_e4m3(from_tiles(s, *s.shape)[0])) for x, s in ((a, sa), (b, sb)))
    yield out, a @ b.T / 2


def _dense(m, config):
    """Runs one of cuDNN's GEMMs. Gives its data, and the product as (M, N, batch)."""
    data, factors = m.prepare_data(**config), []
    for name, rows in (("a", config["M"]), ("b", config["N"])):
        logical = data[name]["source"]
        values = logical.copy_(torch.randn(logical.shape)).float().permute(2, 0, 1)
        if (scales := data.get(f"sf{name}")) is not None:
            scales.view(torch.uint8).random_(123, 126)
            values = scaled(values, from_e8m0(from_tiles(scales, rows, config["K"] // config["sf_vec_size"])))
        factors.append(values)
    alpha = [config["alpha"]] if "alpha" in config else []
    m._tirx_launch(compiled(m, config), data, *alpha)()
    return data, torch.einsum("lmk,lnk->mnl", *factors) * config.get("alpha", 1)


@case(f"{_DENSE}_amax", "pair_m256_n256_k256_e4_e8v32_bf16_kk_n_t128x128_c2x2")
def amax(m, config):
    data, product = _dense(m, config)
    yield data["tirx_output"]["source"], product
    yield data["tirx_amax"], product.abs().max()


@case(f"{_DENSE}_srelu_quant", "source_major_float8_e4m3fn_kn")
def squared_relu(m, config):
    data, product = _dense(m, config)
    yield data["tirx_c"]["source"], product
    yield data["tirx_d"]["source"], product.relu() ** 2 * data["prob"]["source"]


@case(f"{_DENSE}_dsrelu_quant", "major_float8_e4m3fn_mk")
def squared_relu_backward(m, config):
    data, product = _dense(m, config)
    c = data["c"]["source"].float()
    yield data["tirx_d"]["source"], 2 * product.relu() * c * data["prob"]["source"]
    yield data["tirx_dprob"], (product.relu() ** 2 * c).sum(1)


@case(f"{_DENSE}_swiglu_interleaved_quant", "cta2_l2")
@case("cudnn_sm100_dense_gemm_persistent_swiglu", "pair_m256_n256_k256_bf16_f32_bf16_f16_mn_m_t256x64")
def swiglu(m, config):
    data, product = _dense(m, config)
    up, gate = product.unflatten(1, (-1, 2, 32)).unbind(2)
    yield data["tirx_ab12"]["source"], product
    yield data["tirx_c"]["source"], (up * F.silu(gate)).flatten(1, 2)


@case("cudnn_sm100_moe_grouped_gemm_dglu_dbias", "pair23", group_m_list=(256, 256), N=256, K_dim=128)
@case(
    "cudnn_sm100_moe_blockscaled_grouped_gemm_dglu_dbias",
    "pair_e4_t1024_n512_k512_dcst_sw_e5_e8v32_cbf16_de4_bn_t128x256_c1x2",
    group_m_list=[256],
    N=512,
    K=256,
)
def glu_backward(m, config):
    data = m.prepare_data(**config)
    m._data.tirx_launch(compiled(m, config), data)()
    out, expected = data["tirx"], m._data.reference_outputs(data)
    yield (out["d"], expected["d"]) if "d" in expected else (out["d_row"]["tensor"], expected["d_row"], 1 / 8)
    yield out["dprob"], expected["dprob"]
    yield out["dbias"], expected["dbias"], 0.02


@case("cudnn_sm100_gemm_proj_rope_mxfp8_bf16in", num_heads=2)
@case("cudnn_sm100_gemm_proj_rope_mxfp8_mxfp8in", num_heads=2)
def projection_with_rope(m, config):
    m._NUM_HEADS = config["num_heads"]
    data = m.prepare_data(**config)
    m._tirx_launch(compiled(m, config), data)()
    x, w = (data["x"], data["w"]) if "x" in data else (data["x_dequant_bf16"], data["w_dequant_bf16"].T)
    y = (x.float() @ w.float()).unflatten(1, (config["num_heads"], -1))
    even, odd = y[..., -64::2], y[..., -63::2]
    rotated = (
        torch.cat([even, odd], -1) * data["cos"][:, None] + torch.cat([-odd, even], -1) * data["sin"][:, None]
    )
    y, out = torch.cat([y[..., :-64], rotated], -1), data["tirx"]
    yield scaled(out["out_fp8_row"], from_e8m0(out["out_scales_row"])), y, 1 / 16
    yield out["out_fp8_col"].float() * from_e8m0(out["out_scales_col"]).repeat_interleave(32, 0), y, 1 / 16


def _factors(m, config, a_shape, b_shape, **data):
    """Runs one of DeepGEMM's kernels on random fp8 factors. Gives their values, and the result."""
    values = []
    for name, shape in (("a", a_shape), ("b", b_shape)):
        data[name] = torch.randn(shape, device="cuda").to(E4M3)
        codes = random_bytes(*shape[:-1], shape[-1] // 128, low=125, high=129)
        data[f"sf{name}"] = to_words(codes).mT.contiguous().mT
        values.append(scaled(data[name], from_e8m0(codes)))
    out = torch.zeros(*a_shape[:-1], b_shape[-2], dtype=torch.bfloat16, device="cuda")
    m._tirx_launch({"d": out, "M": a_shape[-2], "N": b_shape[-2], "K": a_shape[-1], **data}, config)()
    return *values, out


@case("deepgemm_sm100_fp8_gemm_1d1d", "m1_n7168_k2048", M=200, N=256, K=640)
def fp8(m, config):
    a, b, out = _factors(m, config, (200, 640), (256, 640))
    yield out, a @ b.T


@case("deepgemm_sm100_fp8_bmm", H=2, R=512, D=256, B=8)
def fp8_batched(m, config):
    a, b, out = _factors(m, config, (2, 8, 512), (2, 256, 512), batch=2)
    yield out, a @ b.mT


@case("deepgemm_sm100_m_grouped_fp8_gemm_contiguous", num_groups=2, expected_m_per_group=100, N=256, K=512)
def fp8_grouped(m, config):
    from tirx_kernels.ported.deepgemm._sm100_fp8_fp4_gemm_1d1d.spec import get_theoretical_mk_alignment

    rows = get_theoretical_mk_alignment()
    layout = torch.arange(2, dtype=torch.int32, device="cuda").repeat_interleave(rows)
    a, b, out = _factors(m, config, (2 * rows, 512), (2, 256, 512), grouped_layout=layout, num_groups=2)
    yield out, a.view(2, rows, -1) @ b.mT


@case("deepgemm_sm100_m_grouped_fp8_gemm_masked", "g6_m20_n4096_k2048", num_groups=2, N=256, K=512)
def fp8_masked(m, config):
    counts = torch.tensor([17, 40], dtype=torch.int32, device="cuda")
    groups = {"grouped_layout": counts, "masked_m": counts, "num_groups": 2}
    a, b, out = _factors(m, config, (2, m.MAX_M, 512), (2, 256, 512), **groups)
    for group, count in enumerate(counts.tolist()):
        yield out[group, :count], a[group, :count] @ b[group].T


@case("deepgemm_sm100_k_grouped_fp8_gemm_contiguous", num_groups=2, M=256, N=256)
def fp8_grouped_along_k(m, config):
    depths, values = [128, 256], []
    data = {"M": 256, "N": 256, "K": 384, "num_groups": 2, "d": torch.randn(2, 256, 256, device="cuda")}
    for name in "ab":
        data[name] = torch.randn(384, 256, device="cuda").to(E4M3).T
        codes = random_bytes(256, 384 // config["gran_k"], low=125, high=129)
        data[f"sf{name}"] = to_words(codes).T.contiguous()
        values.append(scaled(data[name], from_e8m0(codes)).split(depths, 1))
    expected = data["d"] + torch.stack([a @ b.T for a, b in zip(*values, strict=True)])
    m._tirx_launch({**data, "grouped_layout": torch.tensor(depths, device="cuda").int()}, config)()
    yield data["d"], expected, 1e-5


def _cast_to_fp4(x, gran_k, **_):
    codes = ((block_maxima(x, gran_k) / 6).log2().ceil() + 127).to(torch.uint8)
    return to_fp4(scaled(x, 1 / from_e8m0(codes))).view(torch.int8), to_words(codes)


def _cast_to_fp8(x, *_):
    scales = x.float().abs().amax(1) / 448
    return (x / scales[:, None]).to(E4M3), scales


def _one_sequence_each(lengths, page_size, processors, indices=None):
    starts = torch.arange(processors + 1, device="cuda").clamp(max=len(lengths))
    return F.pad(starts[:, None], (0, 1)).int()


def _encode_at(where, dtype, rank, *rest):
    """The package loads the driver with ctypes for this one call."""
    _, made = driver.cuTensorMapEncodeTiled(dtype, rank.value, *rest)
    ctypes.memmove(where, made.getPtr(), 128)
    return 0


# What the package asks of DeepGEMM while it makes inputs.
_DEEP_GEMM = SimpleNamespace(
    get_num_sms=lambda: 4,
    get_paged_mqa_logits_metadata=_one_sequence_each,
    utils=SimpleNamespace(
        per_token_cast_to_fp4=_cast_to_fp4,
        cast_back_from_fp4=lambda pairs, words, **_: scaled(from_fp4(pairs), from_e8m0(words)),
        per_custom_dims_cast_to_fp8=_cast_to_fp8,
    ),
)


@case("deepgemm_sm100_fp4_mqa_logits", seq_len=16, seq_len_kv=512, disable_cp=True)
@case("deepgemm_sm100_fp8_mqa_logits", seq_len=16, seq_len_kv=512, disable_cp=True)
@case("deepgemm_sm100_fp4_paged_mqa_logits", batch_size=2, max_num_pages=12, num_pages=32)
@case("deepgemm_sm100_fp8_paged_mqa_logits", batch_size=2, max_num_pages=6, num_pages=16)
def logits(m, config):
    m.load_deep_gemm_mqa = m.load_deep_gemm_paged_mqa = lambda: (_DEEP_GEMM, "")
    from tirx_kernels.ported.deepgemm._sm100_fp8_fp4_mega_moe import spec

    spec._get_cuda_driver = lambda: SimpleNamespace(cuTensorMapEncodeTiled=_encode_at)
    data = m.prepare_data(**config)
    out = (m._launch_tirx_paged_mqa if "num_pages" in config else m._launch_tirx_mqa)(data)
    expected = data["reference"]
    yield out[: len(expected), : expected.shape[1]][expected.isfinite()], expected[expected.isfinite()]


@case("deepgemm_sm100_tf32_hc_prenorm_gemm", m=100, n=24, k=1024, num_splits=2)
def tf32(m, config):
    m.load_deep_gemm_hc = lambda: (_DEEP_GEMM, "")
    data = m.prepare_data(**config)
    products, squares = m._launch_tirx_hc(data)
    yield products.sum(0), data["reference_d"], 1e-3
    yield squares.sum(0), data["reference_sqr"], 1e-5


@case("alphamoe_fp8_blockscale_qwen3next", "m1_official")
def experts(m, config):
    m.NUM_EXPERTS = 32
    data = m.prepare_data(**config, num_ctas=148)
    m._launcher(data)()
    yield data["output"], m._torch_reference(data)[0], 0.02
