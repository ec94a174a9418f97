"""The problems that the library solves, in FlashInfer's names."""

from typing import Any

import torch
from torch import Tensor

from tirx_cuda import kernels
from tirx_cuda.workloads import valid
from tirx_cuda.workloads.matching import solves

Outputs = dict[str, Tensor]

_PAGES = "kv_indptr: int32[_]; kv_indices: int32[_]; kv_last_page_len?: int32[_]; qo_indptr?: int32[_]"
_ATTENDED = "sm_scale: float -> output: half[T, H, V]; lse?: float32[T, H]"
_GATES = "A_log: float[H]; dt_bias: float[H]; scale: float"


def _attended(function: Any, *args: Any, sm_scale: float, **others: Any) -> Outputs:
    if (lengths := others.get("kv_last_page_len")) is not None:  # some declare one too many
        others["kv_last_page_len"] = lengths[: len(others["kv_indptr"]) - 1]
    output, lse = function(*args, causal=True, scale=sm_scale, return_lse=True, lse_in_base_2=True, **others)
    return {"output": output, "lse": lse}


def _listed_pages(
    kv_indices: Tensor, kv_last_page_len: Tensor | None = None, **others: Any
) -> dict[str, float]:
    caches = {name: x for name, x in others.items() if name.endswith("_cache")}
    pages, size = next(iter(caches.values())).shape[:2]
    unused = (
        0
        if kv_last_page_len is None
        else int((size - kv_last_page_len[: len(others["kv_indptr"]) - 1]).sum())
    )
    slots = min(len(kv_indices) * size - unused, len(torch.unique(kv_indices)) * size)
    return dict.fromkeys(caches, max(slots, 0) / max(pages * size, 1))


@solves(
    "paged_attention",
    f"q: half[T, H, D]; k_cache: half[P, S, G, D]; v_cache: half[P, S, G, V]; {_PAGES}; {_ATTENDED}",
    draw=valid.pages,
    reads=_listed_pages,
)
def paged(arch: str, **inputs: Any) -> Outputs:
    return _attended(kernels.paged_attention, arch=arch, **inputs)


@solves(
    "mla_attention",
    "q_nope: half[T, H, V]; q_pe: half[T, H, R]; ckv_cache: half[P, S, V]; kpe_cache: half[P, S, R];"
    f"{_PAGES}; {_ATTENDED}",
    draw=valid.pages,
    reads=_listed_pages,
)
def latent(arch: str, **inputs: Any) -> Outputs:
    return _attended(kernels.mla_attention, arch=arch, **inputs)


@solves(
    "ragged_attention",
    "q: half[T, H, D]; k: half[N, G, D]; v: half[N, G, V]; qo_indptr: int32[B]; kv_indptr: int32[B];"
    + _ATTENDED,
    draw=valid.ragged,
)
def ragged(arch: str, **inputs: Any) -> Outputs:
    return _attended(kernels.ragged_attention, arch=arch, **inputs)


@solves("sample", "probs: float[B, _]; top_k?: int[B]; top_p?: float[B] -> samples: int64[B]")
def sampler(arch: str, **inputs: Any) -> Outputs:
    return {"samples": kernels.sample(arch=arch, **inputs)}


def _routing(
    inputs: dict[str, Any], top_k: int | None, n_group: int, topk_group: int
) -> tuple[Tensor, dict[str, Any]]:
    """The routes and their options. DeepSeek's have a scale, and Llama 4's a bias that they do not use."""
    if (packed := inputs.get("topk_ids")) is not None:  # an int16 expert above a bfloat16 weight
        options = {
            "weights": packed.view(torch.bfloat16)[:, ::2],
            "routing": "llama4" if packed.shape[1] == 1 else "softmax",
        }
        return packed.view(torch.int16)[:, 1::2], options
    options = {"top_k": top_k, "routing": "llama4" if "routing_bias" in inputs else "softmax"}
    if "routed_scaling_factor" in inputs:
        options |= {
            "routing": "deepseek",
            "bias": inputs.get("routing_bias"),
            "route_scale": inputs["routed_scaling_factor"],
        }
        options |= {"groups": n_group, "kept_groups": topk_group}
    return inputs.get("routing_logits"), options  # type: ignore[return-value]


def _routed_experts(
    arch: str, top_k: int | None = None, n_group: int = 1, topk_group: int = 1, **inputs: Any
) -> dict[str, float]:
    routes, options = _routing(inputs, top_k, n_group, topk_group)
    experts = routes if "weights" in options else kernels.route(routes, arch=arch, **options)[0]
    local, count = (
        experts.unique().long() - inputs.get("local_expert_offset", 0),
        len(inputs["gemm1_weights"]),
    )
    return {
        name: int(((local >= 0) & (local < count)).sum()) / count
        for name in inputs
        if name.startswith("gemm")
    }


@solves(
    "moe",
    """routing_logits?: float[T, _]; routing_bias?: float[_]; topk_ids?: int32[T, _];
    hidden_states: float|fp8[T, H]; gemm1_weights: float|fp8[E, _, H]; gemm2_weights: float|fp8[E, H, _];
    hidden_states_scale?: float32[_, T]; gemm1_weights_scale?: float32[E, _, _];
    gemm2_weights_scale?: float32[E, _, _]; output1_scales_scalar?: float32[E];
    output1_scales_gate_scalar?: float32[E]; output2_scales_scalar?: float32[E];
    local_expert_offset?: int; routed_scaling_factor?: float -> output: float[T, H]""",
    draw=valid.routes,
    reads=_routed_experts,
)
def mixture(
    arch: str, top_k: int | None = None, n_group: int = 1, topk_group: int = 1, **inputs: Any
) -> Outputs:
    (routes, options), get = _routing(inputs, top_k, n_group, topk_group), inputs.get
    output = kernels.moe(
        *(inputs["hidden_states"], routes, inputs["gemm1_weights"], inputs["gemm2_weights"]),
        first_expert=get("local_expert_offset", 0),
        gate_last=True,
        x_scales=inputs["hidden_states_scale"].T if "hidden_states_scale" in inputs else None,
        gate_up_scales=get("gemm1_weights_scale"),
        down_scales=get("gemm2_weights_scale"),
        gate_factor=get("output1_scales_gate_scalar"),
        up_factor=get("output1_scales_scalar"),
        down_factor=get("output2_scales_scalar"),
        arch=arch,
        **options,
    )
    return {"output": output}


def _by_token(tokens: str) -> str:
    rest = {"q": "G, K", "k": "G, K", "v": "H, V", "a": "H", "b": "H"}
    return "; ".join(f"{name}: float[{tokens}, {sizes}]" for name, sizes in rest.items())


def _delta(arch: str, scale: float, cu_seqlens: Tensor | None = None, **inputs: Any) -> Outputs:
    state, output = kernels.gated_delta_rule(scale=scale or None, indptr=cu_seqlens, arch=arch, **inputs)
    return {"output": output, "new_state": state}


_STATES = "state: float[B, H, V, K] -> new_state: float[B, H, V, K]"
delta_step = solves(
    "gated_delta_rule",
    f"{_by_token('B, T')}; {_GATES}; {_STATES}; output: float[B, T, H, V]",
    draw=valid.delta_rule,
)(_delta)
delta_prefill = solves(
    "gated_delta_rule",
    f"{_by_token('T')}; cu_seqlens: int[_]; {_GATES}; {_STATES}; output: float[T, H, V]",
    draw=valid.delta_rule,
)(_delta)


@solves(
    "gated_delta_rule",
    f"""{_by_token("B, T")}; {_GATES}; initial_state: float[P, H, V, K]; initial_state_indices: int[B];
    intermediate_states_buffer: float[P, T, H, V, K]
    -> output: float[B, T, H, V]; final_state: float[P, H, V, K]""",
    draw=valid.delta_rule,
)
def delta_draft(
    arch: str,
    scale: float,
    initial_state: Tensor,
    initial_state_indices: Tensor,
    intermediate_states_buffer: Tensor,
    **inputs: Any,
) -> Outputs:
    """Tokens that may yet be rejected leave the pool as it is."""
    options = {"indices": initial_state_indices, "every_state": True, "scale": scale or None, "arch": arch}
    states, output = kernels.gated_delta_rule(initial_state, **inputs, **options)  # type: ignore[arg-type]
    intermediate_states_buffer[initial_state_indices] = states
    return {"output": output, "final_state": initial_state.clone()}


@solves(
    "mamba_update",
    """state: float[P, H, D, N]; x: float[B, H, D]; dt: float[B, H, D]; A: float[H, D, N]; B: float[B, G, N];
    C: float[B, G, N]; D: float[H, D]; dt_bias: float[H, D]; state_batch_indices: int[B]
    -> output: float[B, H, D]; new_state: float[P, H, D, N]""",
    draw=valid.mamba,
)
def mamba(arch: str, state_batch_indices: Tensor, **inputs: Any) -> Outputs:
    state, output = kernels.mamba_update(indices=state_batch_indices, arch=arch, **inputs)
    return {"output": output, "new_state": state}
