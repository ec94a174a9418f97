"""Norms, activations, quantisation and top-k."""

import torch
import torch.nn.functional as F

from scripts.survey.cases import case, compiled
from scripts.survey.formats import (
    E4M3,
    block_maxima,
    from_e4m3,
    from_e8m0,
    from_fp4,
    from_tiles,
    scaled,
)


def _rms(x, weight, eps):
    return F.rms_norm(x.float(), x.shape[-1:], weight.float(), eps)


def _quantised(values, scales, x, top):
    """Each scale fits its block, and each value is within half a step of `x` under that scale."""
    wanted = block_maxima(x, x.shape[-1] // scales.shape[-1]) / top
    if (scales.log2() % 1 == 0).all():
        yield scales.log2(), wanted.log2().ceil(), 0
    else:
        yield scales / wanted, torch.ones_like(scales), 0.065
    exact = scaled(x, 1 / scales).clamp(-top, top)
    smallest, bits = (1, 1) if top == 6 else (2**-6, 3)
    step = torch.exp2(exact.abs().clamp(min=smallest).log2().floor() - bits)
    yield 1 + (values - exact) / step, torch.ones_like(exact), 0.51


@case("rmsnorm", hidden_size=4096, batch_size=5)
def plain_rmsnorm(m, config):
    x, weight = m.prepare_data(config["batch_size"], config["hidden_size"])
    out = torch.empty_like(x)
    compiled(m, config)(*m._kernel_args(x, weight, out))
    yield out, _rms(x, weight, m.eps)


@case("flashinfer_rmsnorm", M=5, H=4096)
@case("flashinfer_rmsnorm_quant", M=5, H=4096, scale=0.5)
@case("flashinfer_fused_add_rmsnorm_quant", M=5, H=4096, scale=0.5)
def rmsnorm(m, config):
    data, dtype = m._prepare_tensors(config), config.get("dtype") or config["output_dtype"]
    out = m._prepare_output(config["M"], config["H"], data["y_row_stride"], dtype, initialize_padding=True)
    data["weight"].clamp_(-4, 4)  # one is so large that it would hide every other error
    x = data["x"] if "x" in data else data["input"].float() + data["residual"]
    m._launch_tirx(compiled(m, config), data, out, config)
    expected = _rms(x, data["weight"], config["eps"]) / config.get("scale", 1)
    yield out["view"], expected, 1 / 16 if out["view"].dtype == E4M3 else 0.001


@case("flashinfer_fused_add_rmsnorm", M=5, H=4096)
def add_rmsnorm(m, config):
    data = m._prepare_tensors(config)
    x = data["input"].float() + data["residual"]
    m._launch_tirx(compiled(m, config), data, config)
    yield from ((data["residual"], x), (data["input"], _rms(x, data["weight"], config["eps"])))


@case("flashinfer_qk_rmsnorm", B=3)
def head_rmsnorm(m, config):
    data = m._prepare_tensors(config)
    sizes = config["B"], config["N"], config["H"], data["y_batch_stride"], data["y_head_stride"]
    out = m._prepare_output(*sizes, config["dtype"], initialize_padding=True)
    m._launch_tirx(compiled(m, config), data, out, config)
    yield out["view"], _rms(data["x"], data["weight"], m._DEFAULT_EPS)


@case("flashinfer_rmsnorm_fp4quant", M=5, H=1024)
@case("flashinfer_add_rmsnorm_fp4quant", M=5, H=1024)
def rmsnorm_to_fp4(m, config):
    data = m._prepare_tensors(config)
    out = m._prepare_output(config, **({} if "residual" in data else {"initialize": True}))
    x = _rms(data["x"] + data.get("residual", 0), data["weight"], config["eps"]) * data["global_scale"]
    m._launch_tirx(compiled(m, config), data, out, config)
    yield from _quantised(from_fp4(out["y"]), from_e4m3(out["scale"]), x, 6)


@case("flashinfer_layernorm", M=5, H=1024)
def layernorm(m, config):
    data = m._prepare_tensors(config)
    out = m._prepare_output(config["M"], config["H"], data["y_row_stride"], initialize_padding=True)
    m._launch_tirx(compiled(m, config), data, out, config)
    yield (
        out["view"],
        F.layer_norm(data["x"].float(), [config["H"]], data["gamma"], data["beta"], config["eps"]),
    )


@case("flashinfer_fused_dit_layernorm", "grgb_bf16_b1_r1", num_rows=3)
def gated_layernorm(m, config):
    data, out = m._prepare_tensors(config), m._prepare_output(config)
    m._launch_tirx(compiled(m, config), data, out, config)
    yield from zip((out["residual"], out["norm"]), m._math_oracle(data, config), strict=True)


def _swiglu(x):
    gate, up = x.float().chunk(2, -1)
    return F.silu(gate) * up


@case("act_and_mul", "silu_fp16_d128_t16")
def activation(m, config):
    (x,) = m.prepare_data(**config)
    out = x.new_empty(16, 128)
    compiled(m, config)(x, out)
    yield out, _swiglu(x)


@case("silu_and_mul_nvfp4_experts_quantize", "fp16_b2_m64_k16", k=128, mask_mode="full")
def activation_to_fp4(m, config):
    x, mask, scale = m.prepare_data(**config)
    out, scales = m._alloc_outputs(config["dtype"], 2, 64, 128)
    m._run_launch(compiled(m, config), x, scale, out, scales, mask, 2, 64, 128)
    yield from _quantised(
        from_fp4(out), from_e4m3(from_tiles(scales, 64, 8)), _swiglu(x) * scale[:, None, None], 6
    )


_ROWS = {"m": 9, "k": 256, "sf_layout": "128x4"}


@case("mxfp4_quantize", **_ROWS)
def mxfp4(m, config):
    (x,), (out, scales) = m.prepare_data(**config), m._alloc_outputs(**_ROWS)
    compiled(m, config)(x.view(-1), out.view(-1), scales)
    yield from _quantised(from_fp4(out), from_e8m0(from_tiles(scales, 9, 8)[0]), x, 6)


@case("mxfp8_quantize", **_ROWS)
def mxfp8(m, config):
    (x,), (out, scales) = m.prepare_data(**config), m._alloc_outputs(**_ROWS)
    compiled(m, config)(x.view(-1), out.view(-1), scales, 9, 128)
    yield from _quantised(from_e4m3(out), from_e8m0(from_tiles(scales, 9, 8)[0]), x, 448)


@case("nvfp4_quantize", **_ROWS)
def nvfp4(m, config):
    (x, scale), (out, scales) = m.prepare_data(**config), m._alloc_outputs(**_ROWS)
    m._run_launch(compiled(m, config), x, scale, out, scales, **_ROWS)
    yield from _quantised(from_fp4(out), from_e4m3(from_tiles(scales, 9, 16)[0]), x * scale, 6)


@case("nvfp4_quantize_per_token", **_ROWS)
def nvfp4_per_token(m, config):
    (x, inverse), (out, scales, per_token) = m.prepare_data(**config), m._alloc_outputs(**_ROWS)
    compiled(m, config)(x.view(-1), out.view(-1), scales, per_token, 9, inverse)
    yield per_token, x.abs().amax(1) * inverse, 1e-6
    yield from _quantised(from_fp4(out), from_e4m3(from_tiles(scales, 9, 16)[0]), x / per_token[:, None], 6)


def _top(scores, out, k):
    yield out["indices"].sort().values, scores.topk(k).indices.sort().values, 0
    yield out["values"], scores.gather(1, out["indices"].long()), 0


@case("fast_topk_clusters", "f32_plain_b16_l16384_k256", batch=2)
def top_k_in_clusters(m, config):
    data = m.prepare_data(**config)
    out = m.alloc_outputs(data)
    compiled(m, config)(*m.build_tirx_args(data, out))
    yield from _top(data["logits"], out, config["k"])


@case("filtered_topk", "f32_plain_r4_l8192_k256", num_rows=1)
def filtered_top_k(m, config):
    config = m._normalize_config(config)
    data, out = m.prepare_data(**config), m.alloc_outputs(config)
    m._launch_tirx(compiled(m, config), None, m.build_tirx_args(config, data, out))
    yield from _top(data["scores"], out, config["k"])


@case("radix_topk_multi_cta", "f32_basic_r4_l57596_k256", num_rows=1)
@case("radix_topk_single_cta", "f32_basic_r1_l32768_k256")
def radix_top_k(m, config):
    config = m._normalize_config(config)
    data, out = m.prepare_data(**config), (getattr(m, "alloc_outputs", None) or m._alloc_outputs)(config)
    m._launch_tirx(compiled(m, config), config, data, out)
    yield from _top(data["scores"], out, config["k"])


@case("stable_sort_topk_by_value", "f32_r1_k256")
def sort(m, config):
    config = m._normalize_config(config)
    data = m.prepare_data(**config)
    out = m.clone_inputs(data)
    compiled(m, config)(*m.build_tirx_args(config, data, out))
    values, order = data["values"].sort(descending=True, stable=True)
    yield from ((out["values"], values, 0), (out["indices"], data["indices"].gather(1, order), 0))
