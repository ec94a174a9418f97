"""The ops that we claim, by their OpInfo names, and what is refused of them."""

import torch

DTYPES = (torch.float32, torch.bfloat16, torch.int64, torch.bool)

_FAMILIES = {
    "Arithmetic": """
        abs add addcdiv addcmul ceil clamp clamp_max clamp_min copysign div.floor_rounding
        div.no_rounding_mode div.trunc_rounding float_power floor floor_divide fmax fmin fmod frac lerp
        max.binary maximum min.binary minimum mul nan_to_num neg positive pow reciprocal remainder round
        round.decimals_0 round.decimals_3 round.decimals_neg_3 rsqrt rsub sgn sign sqrt square sub
        true_divide trunc
    """,
    "Functions": """
        acos asin atan atan2 cos cosh deg2rad erf exp exp2 expm1 log log10 log1p log2 logaddexp logit
        rad2deg sigmoid sin sinh tan tanh xlogy
    """,
    "Comparisons and bits": """
        bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor eq ge gt
        isclose isfinite isinf isnan isneginf isposinf le logical_and logical_not logical_or logical_xor lt
        masked_fill ne signbit where
    """,
    "Activations": """
        F.celu F.elu F.gelu F.glu F.hardshrink F.hardsigmoid F.hardswish F.hardtanh F.leaky_relu
        F.logsigmoid F.mish F.prelu F.relu F.relu6 F.selu F.silu F.softmin F.softplus F.softshrink
        F.softsign F.tanhshrink F.threshold log_softmax log_softmax.with_dtype softmax softmax.with_dtype
    """,
    "Norms": """
        F.batch_norm F.cosine_similarity F.group_norm F.instance_norm F.layer_norm F.normalize F.rms_norm
        linalg.vector_norm native_layer_norm
    """,
    "Products and attention": """
        F.linear F.scaled_dot_product_attention addmm addmv addr baddbmm bmm dot einsum inner matmul mm mv
        outer tensordot
    """,
    "Convolution and resampling": """
        F.avg_pool1d F.avg_pool2d F.avg_pool3d F.conv1d F.conv2d F.conv3d F.conv_transpose1d
        F.conv_transpose2d F.conv_transpose3d F.interpolate.bilinear F.interpolate.nearest
        F.max_pool1d F.max_pool2d F.max_pool3d F.pixel_shuffle F.pixel_unshuffle F.unfold
    """,
    "Reductions, scans and sorting": """
        F.cross_entropy F.mse_loss F.nll_loss all amax amin aminmax any argmax argmin argsort count_nonzero
        cumprod cumsum diff logsumexp max.reduction_no_dim max.reduction_with_dim mean min.reduction_no_dim
        min.reduction_with_dim nansum prod sort std std_mean sum topk trace var var_mean
    """,
    "Indexing": """
        F.embedding __getitem__ diagonal_scatter gather index_add index_copy index_fill index_put
        index_select scatter scatter_add select_scatter slice_scatter take_along_dim
    """,
    "Views": """
        T broadcast_tensors broadcast_to chunk contiguous diagonal expand expand_as flatten mT movedim
        narrow permute reshape select slice split split_with_sizes squeeze t transpose unbind unflatten
        unfold unsqueeze view view_as
    """,
    "Copies": """
        F.dropout F.pad.circular F.pad.constant F.pad.reflect F.pad.replicate bfloat16 bool byte cat char
        clone constant_pad_nd diag diag_embed double flip float half hstack int long repeat
        repeat_interleave roll short stack tile to tril triu vstack
    """,
    "New tensors": """
        arange eye fill full full_like new_full new_ones new_zeros ones ones_like scalar_tensor zero_ zeros
        zeros_like
    """,
}
FAMILIES = {
    family: [name.replace("F.", "nn.functional.") for name in names.split()]
    for family, names in _FAMILIES.items()
}
CLAIMED = [name for names in FAMILIES.values() for name in names]

_RESHAPES_INPUT = ("changes an input's shape", "the in-place form, on an argument")
_RANDOM = ("random numbers|dropout is for training", "dropout in training")

# For each op: what its `TraceError` may say, and what that means. Any other refusal is a failure.
REFUSED = {
    "__getitem__": ("depend on a tensor's values", "a mask"),
    "index_put": (
        "depend on a tensor's values",
        "a mask, unless it is the one index and one number is written",
    ),
    "narrow": ("depend on a tensor's values", "a `start` that is a tensor"),
    "nn.functional.dropout": _RANDOM,
    "nn.functional.embedding": ("embedding_renorm", "`max_norm`"),
    "nn.functional.scaled_dot_product_attention": _RANDOM,
    "pow": (
        "an integer's exponent",
        "an integer to a negative power, or (but for 2) to a tensor of integers",
    ),
    "repeat_interleave": ("repeat_interleave", "`repeats` that are a tensor"),
    "scatter": ("reduce='multiply'", '`reduce="multiply"`'),
    "squeeze": _RESHAPES_INPUT,
    "t": _RESHAPES_INPUT,
    "transpose": _RESHAPES_INPUT,
    "unsqueeze": _RESHAPES_INPUT,
}
