"""What reading the survey's reports has shown."""

_EARLY_EXIT = ("exits, freeing its shared memory", "it neither commits its TMA stores nor waits for them")

# Each kernel with a real fault: words of its report, and the cause.
FAULTS = {
    "flash_mla_sparse_fwd": _EARLY_EXIT,
    "sparse_flashmla_prefill_head64_phase1": _EARLY_EXIT,
    "sparse_flashmla_prefill_head128_phase1": _EARLY_EXIT,
    "cudnn_sm100_bsa_backward_blk128": _EARLY_EXIT,
    "cudnn_sm100_bsa_backward_blk64": (
        "the tcgen05.dealloc of",
        "the barrier before tcgen05.dealloc leaves out the warps that have yet to read dQ",
    ),
    "gdn_cp_prefill_sm100": (
        "the tcgen05.dealloc of",
        "warp 0 frees tensor memory with no barrier after the other warps' loads",
    ),
    "cudnn_sm100_gdn_bprop_f16": (
        "read, with no barrier between the two",
        "a tile overwrites the scratch space of a reduction that two warps may still be reading",
    ),
    "cudnn_sm100_gdn_recompute_f16": (
        "wrote, with no barrier between the two",
        "one lane signals that its warp's stores are done, with no __syncwarp before",
    ),
}

_PEERS = "it needs several GPUs, or their communication libraries"
_PLAN = "its inputs are a mask plan that cuDNN makes on a GPU"
NO_CASE = {
    "allgather_gemm": _PEERS,
    "gemm_reduce_scatter": _PEERS,
    "deepep_combine": _PEERS,
    "deepep_dispatch": _PEERS,
    "sm100_fp8_fp4_mega_moe": _PEERS,
    "sparse_flashmla_decode_head64": "it converts fp8 to bfloat16 in a way that CUDA 13.0 cannot compile",
    "cudnn_sm100_flex_attention_backward": _PLAN,
    "cudnn_sm100_flex_attention_forward_hd256": _PLAN,
}
