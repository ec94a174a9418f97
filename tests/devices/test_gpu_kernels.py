"""What the fused kernels do on the GPU's architectures, as the emulator counts it."""

import math
import operator

import pytest
import torch

import tirx_cuda as tc
from scripts import bench_graph
from tests.devices.support import assert_same, call, check, kinds, randn
from tests.kernels.support import held_to_standard
from tirx_cuda.devices import executable

BF16 = torch.bfloat16
both = pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
@pytest.mark.parametrize("name", bench_graph.CASES)
def test_memory_bound_layers_are_one_launch_that_moves_the_plans_bytes(name, dtype):
    _, *shapes = (bench_graph.inductor_kernels.CASES | bench_graph.inductor_kernels.GRAPH_CASES)[name]
    inputs = [randn(*((4, *shape[1:]) if shape[1:] else shape), dtype=dtype) for shape in shapes]
    first, *rest = bench_graph.CASES[name](*(tc.Tensor(x, "emulator") for x in inputs))
    plan = first.plan(*rest)
    with held_to_standard() as (profiles, _):
        first.realize(*rest)
    (profile,), (item,) = profiles, plan.schedule.work_items
    assert item.resources.static_read_bytes == profile.distinct_bytes_read == sum(x.nbytes for x in inputs)
    assert item.resources.static_write_bytes == profile.distinct_bytes_written == profile.global_bytes_written
    assert all("v4" in opcode for opcode in profile.opcodes if opcode.startswith(("ld.global", "st.global")))


@pytest.mark.slow
@pytest.mark.parametrize("name", bench_graph.CASES)
def test_no_more_instructions_than_inductor(name):
    _, ours, theirs = bench_graph.compare(name, rows=8)
    assert ours.warp_instructions <= theirs.warp_instructions


@both
def test_matmul_bias_and_activation_are_one_launch(arch):
    inputs = randn(2, 70, 64, dtype=BF16), randn(72, 64, dtype=BF16) / 8, randn(72, dtype=BF16)
    with held_to_standard() as (profiles, _):
        plan = check(lambda *args: call("gelu", call("linear", *args)), *inputs, device="emulator", arch=arch)
    assert [cluster.kind for cluster in plan.fusion.clusters] == ["dot_epilogue"]
    assert [p.distinct_bytes_read + p.distinct_bytes_written for p in profiles] == [plan.static_total_bytes]


def written_out(q, k, v):
    return (q @ k.mT / 8).softmax(-1) @ v


def by_hand(q, k, v):
    scores = (q @ k.transpose(2, 3)).float() * 0.125
    powers = (scores - scores.amax(-1, keepdim=True)).exp()
    return (powers / powers.sum(-1, keepdim=True)).to(q.dtype) @ v


def filled(q, value, dtype):
    if isinstance(q, torch.Tensor):
        return torch.full((70, 70), value, dtype=dtype)
    return tc.Tensor.full((70, 70), value, dtype=dtype, device=q.device, arch=q._device.arch.name)


def masked(q, k, v, diagonal=0):
    scores = (q @ k.mT * 0.125).masked_fill(~filled(q, True, torch.bool).tril(diagonal), -math.inf)
    return scores.softmax(-1) @ v


def added(q, k, v):
    return (0.125 * (q @ k.mT) + filled(q, -math.inf, q.dtype).triu(1)).softmax(-1) @ v


def grouped(q, k, v):
    return call("scaled_dot_product_attention", q, k[:, :2], v[:, :2], is_causal=True, enable_gqa=True)


def grouped_unmasked(q, k, v):
    return call("scaled_dot_product_attention", q, k[:, :2], v[:, :2], enable_gqa=True)


def one_key_head(q, k, v):
    return written_out(q, k[:, :1], v[:, :1])


def repeated(q, k, v):
    return written_out(q, *(x[:, :2].repeat_interleave(2, 1) for x in (k, v)))


def heads():
    """As projections leave them: the heads of one token are neighbours."""
    return [(randn(2, 70, 4, 64).roll(n, 1)).to(BF16).transpose(1, 2) for n in range(3)]


@pytest.mark.sampled(5)
@pytest.mark.parametrize(
    ("function", "arch"),
    [
        (written_out, "sm_80"),
        *((f, "sm_90a") for f in (written_out, by_hand, masked, added, grouped, repeated)),
        *((f, "sm_90a") for f in (grouped_unmasked, one_key_head)),
    ],
)
def test_attention_is_one_launch_however_it_is_written(function, arch):
    with tc.emulator.record() as profiles:
        plan = check(function, *heads(), device="emulator", arch=arch, tolerance=3e-2)
    assert kinds(plan) == ["flash_attention"]
    assert [cluster.kind for cluster in plan.fusion.clusters] == ["flash_attention"]
    assert len(profiles) == 1


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("function", "fuses"),
    [
        (lambda q, k, v: masked(q, k, v, diagonal=1), True),
        (lambda q, k, v: (q @ k.mT * -0.125).softmax(-1) @ v, True),
        (lambda q, k, v: (q @ k.mT * 0.125).tanh().softmax(-1) @ v, True),
        (lambda q, k, v: (q @ k.mT * 0.125).softmax(-2) @ v, False),
        (lambda q, k, v: [weights := (q @ k.mT * 0.125).softmax(-1), weights @ v], False),
        (lambda q, k, v: written_out(q.float(), k.float(), v.float()), False),
    ],
)
def test_what_only_looks_like_plain_attention(function, fuses):
    executable._cache.clear()
    for fusable in (masked, lambda q, k, v: (q @ k.mT * 0.125).softmax(-1) @ v):  # so its plan is remembered
        assert kinds(fusable(*(tc.Tensor(x, "interpreter") for x in heads())).plan()) == ["flash_attention"]
    plan = check(function, *heads(), device="emulator" if fuses else "interpreter", tolerance=3e-2)
    assert ("flash_attention" in kinds(plan)) == fuses


def merged(heads):
    return heads.transpose(1, 2).reshape(140, 256)


@pytest.mark.parametrize(
    ("attend", "arch"),
    [(written_out, "sm_80"), (written_out, "sm_90a"), (grouped, "sm_90a"), (grouped_unmasked, "sm_80")],
)
def test_attention_stores_its_heads_merged_for_the_next_projection(attend, arch):
    def function(q, k, v, weight):
        return merged(attend(q, k, v)) @ weight

    with tc.emulator.record() as profiles:
        inputs = *heads(), randn(256, 64, dtype=BF16) / 16
        plan = check(function, *inputs, device="emulator", arch=arch, tolerance=3e-2)
    assert kinds(plan) == ["flash_attention", "dot_general"]
    assert len(profiles) == 2


@pytest.mark.parametrize(
    ("function", "launches"),
    [
        (merged, 1),
        (lambda y: y.permute(2, 1, 0, 3).contiguous(), 1),
        (lambda y: operator.iadd(y.transpose(1, 2).contiguous(), 1), 2),
        (lambda y: y.mT.contiguous(), 2),  # its rows would not be contiguous
        (lambda y: y.transpose(1, 2)[:, :35].contiguous(), 2),
        (lambda y: y.flip(2), 2),
        (lambda y: [merged(y), y], 2),
    ],
)
def test_which_orders_attention_can_store(function, launches):
    plan = check(lambda *qkv: function(written_out(*qkv)), *heads(), device="emulator", tolerance=3e-2)
    assert kinds(plan)[0] == "flash_attention"
    assert len(kinds(plan)) == launches


def test_attention_whose_transposed_keys_are_stored():
    def function(q, k, v):
        keys = k.mT.contiguous()
        return (q @ keys * 0.125).softmax(-1) @ v, keys

    check(function, *(x[0, :1, :16] for x in heads()), device="emulator", tolerance=3e-2)


def test_misaligned_memory_that_was_written_is_still_misaligned():
    def function(x):
        x += 1
        loop = tc.iterate(lambda y: y + x, x, steps=1) if isinstance(x, tc.Tensor) else x + x
        return loop, (x @ x.mT / 64).softmax(-1) @ x

    data = randn(16 * 64 + 1, dtype=BF16)[1:].view(1, 16, 64)
    check(function, data, device="emulator", tolerance=3e-2)


def test_a_new_scale_reaches_the_attention_kernel():
    for scale in (0.125, 0.02):
        check(
            lambda q, k, v, s=scale: (q @ k.mT * s).softmax(-1) @ v,
            *heads(),
            device="emulator",
            tolerance=3e-2,
        )


def test_a_long_reduction_is_split_over_blocks():
    x = randn(2, 2**17)
    with tc.emulator.record() as profiles:
        assert_same(tc.Tensor(x, "emulator").square().sum(1), x.square().sum(1))
    assert [profile.grid[0] for profile in profiles] == [32, 1]
    assert profiles[0].global_bytes_read == x.nbytes


@pytest.mark.parametrize("rows", [100, 1000])
def test_a_column_reduction_stays_coalesced(rows):
    x = randn(rows, 256)
    with tc.emulator.record() as profiles:
        assert_same((tc.Tensor(x, "emulator") * 2).sum(0), (x * 2).sum(0), 1e-4)
    for profile in profiles:
        assert profile.global_sectors * 32 == profile.global_bytes_read + profile.global_bytes_written


def test_an_embedding_reads_whole_vectors():
    table, index = randn(50, 256, dtype=BF16), torch.tensor([3, 49, 3, 0])
    with tc.emulator.record() as profiles:
        check(lambda table, index: table[index], table, index, device="emulator")
    assert profiles[0].distinct_bytes_read == 3 * 512 + index.nbytes
    assert any("v4" in opcode for opcode in profiles[0].opcodes if opcode.startswith("ld.global"))


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_89", "sm_100a", "sm_120"])
def test_every_architecture(arch):
    def layer(x, weight):
        y = call("rms_norm", x * x + x, (64,)) @ weight
        return y, y.to(torch.float8_e4m3fn).float().amax(0)

    check(
        layer,
        randn(9, 64, dtype=BF16),
        torch.eye(64, dtype=BF16),
        device="emulator",
        arch=arch,
        tolerance=0.07,
    )
