"""Problems that the library solves."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch

import tirx_cuda as tc
from scripts import run_definitions
from tests.workloads.support import case_of, cli, evaluate, public_problems, tensor, write_problem
from tirx_cuda.workloads import valid
from tirx_cuda.workloads.problem import Problem
from tirx_cuda.workloads.trace import Failure

PAGED = json.loads((Path(__file__).parents[2] / "python/problems/paged_decode/definition.json").read_text())
SMALL = {"uuid": "w", "axes": {"batch": 2, "listed": 5}, "inputs": {}}


def paged(folder, workload=SMALL, device="emulator", **changes):
    return evaluate(folder, case_of(folder, [workload], **PAGED | changes), draws=1, device=device)


def test_a_copy_under_another_name_is_solved_and_only_its_listed_keys_count(tmp_path):
    trace = paged(tmp_path, name="mine")
    assert trace.passed
    assert trace.facts["solver"] == "paged_attention"
    keys = (trace.facts["bytes"] - 2 * 2 * 8 * 64 * 2 - 4 * (3 + 5 + 2)) / (2 * 2 * 64 * 2)
    assert keys in range(3 * 16 + 2, 5 * 16 + 1)


def test_changed_maths_fails_and_names_the_op(tmp_path):
    trace = paged(tmp_path, reference=PAGED["reference"].replace("* sm_scale", "* sm_scale / 2"))
    assert trace.evaluation.status == "INCORRECT_NUMERICAL"
    assert trace.evaluation.log.startswith("the library's paged_attention fits its inputs, but not")


def test_a_reference_that_traces_is_compiled_if_the_op_is_wrong_for_it(tmp_path):
    trace = paged(tmp_path, reference=f"def run({', '.join(PAGED['inputs'])}):\n    return q * 2\n")
    assert trace.passed
    assert trace.facts["solver"] == "compiler"


@pytest.mark.parametrize(
    "changed",
    [
        {"q": tensor("batch", "heads", "size")},
        {"v_cache": tensor("pages", "heads", "key_heads", "size", dtype="bfloat16")},
    ],
)
def test_another_dtype_or_shape_is_no_match(tmp_path, changed):
    assert not run_definitions.match_of(
        case_of(tmp_path, [SMALL], **PAGED | {"inputs": PAGED["inputs"] | changed})
    )


def test_on_cpu_the_refusal_names_the_way_out(tmp_path):
    assert "the library's paged_attention solves it" in paged(tmp_path, device="cpu").evaluation.log


def test_a_file_is_used_if_it_is_there_and_otherwise_drawn(tmp_path):
    files = {
        name: {"type": "safetensors", "path": f"{name}.safetensors", "tensor_key": "x"}
        for name in ("kv_indices", "kv_indptr")
    }
    safetensors.torch.save_file(
        {"x": torch.full([5], 7, dtype=torch.int32)}, tmp_path / "kv_indices.safetensors"
    )
    reference = PAGED["reference"].replace("    output =", "    assert (kv_indices == 7).all()\n    output =")
    trace = paged(tmp_path, SMALL | {"inputs": files}, reference=reference)
    assert trace.passed
    assert trace.evaluation.log == "drawn, since their files are missing: kv_indptr"


@pytest.mark.parametrize("seed", range(20))
def test_drawn_tables_give_each_query_a_key(seed):
    torch.manual_seed(seed)
    count, size = seed % 5 + 1, seed % 3 * 4 + 1
    listed = count + seed
    total = count + int(torch.randint(listed * size - count + 1, ()))
    blanks = {"q": torch.empty(total), "k_cache": torch.empty(30, size), "qo_indptr": None}
    drawn = valid.pages(torch.empty(count + 1), torch.empty(listed), torch.empty(count), **blanks)
    queries, keys = (
        drawn["qo_indptr"].diff(),
        (drawn["kv_indptr"].diff() - 1) * size + drawn["kv_last_page_len"],
    )
    assert (drawn["qo_indptr"][-1], drawn["kv_indptr"][-1], len(drawn["kv_indices"].unique())) == (
        total,
        listed,
        listed,
    )
    assert ((queries > 0) & (queries <= keys) & (drawn["kv_last_page_len"] <= size)).all()


def test_sizes_that_make_no_tables_are_refused():
    with pytest.raises(Failure) as refusal:
        valid.ragged(torch.empty(9), torch.empty(4), torch.empty(3))
    assert "9 queries do not make 2 sequences" in refusal.value.log


def test_an_axis_follows_from_a_constraint(tmp_path):
    axes, constraints = {name: {"type": "var"} for name in "nm"}, ["m == n + 1", "n == x[-1].item()"]
    path = write_problem(
        tmp_path, [{"uuid": "w", "axes": {"n": 2, "m": 3}, "inputs": {}}], axes=axes, constraints=constraints
    )
    found = [Problem(path).cases(given)[0].axes for given in ({"n": 7}, {"n": 7, "m": 1})]
    assert found == [{"n": 7, "m": 8}, {"n": 7, "m": 1}]


@pytest.mark.slow
def test_a_users_own_match_with_its_estimate(tmp_path):
    (mine := tmp_path / "mine.py").write_text(
        "import tirx_cuda as tc\n"
        "@tc.solves('my softmax', 'x: float[N] -> y: float[N]')\n"
        "def solve(x, arch, n, power):\n"
        "    return {'y': tc.kernels.softmax(x[:n] * power, arch=arch)}\n"
    )
    reference = "def run(x):\n    POWER = 3\n    return x.new_tensor(x.tolist()).mul(POWER).softmax(0)\n"
    shown = cli(
        write_problem(tmp_path / "p", reference=reference), "--matches", mine, "--gpu", "H100", "--draws", 1
    ).stdout
    assert "my softmax" in shown
    assert "share of" in shown
    with pytest.raises(tc.RegistrationError, match="a signature is like"):
        tc.solves("mine", "x: float[N]")


@pytest.mark.parametrize(
    "name",
    [
        "gqa_paged_prefill_causal_h16_kv1_d128_ps64",
        "mla_paged_decode_h16_ckv512_kpe64_ps64",
        "mla_ragged_prefill_causal_h8_qk192_vo128",
        "moe_fp8_block_scale_ds_routing_topk8_ng8_kg4_e32_h7168_i2048",
        "trtllm_fp4_block_scale_routed_moe_topk1_e16_h5120_i8192",
        "trtllm_fp8_per_tensor_scale_moe_topk1_e16_h5120_i8192",
        "top_k_top_p_sampling_from_probs_v128256",
        "gdn_decode_qk4_v8_d128_k_last",
        "gdn_mtp_qk4_v8_d128_k_last",
        "gdn_prefill_qk4_v8_d128_k_last",
        "mamba_ssu_decode_h64_d64_s128_ng4",
    ],
)
@pytest.mark.slow
def test_public_problems(name, tmp_path):
    case = run_definitions.small_case(public_problems() / "flashinfer" / name / "definition.json")
    trace = evaluate(tmp_path, run_definitions.reduced(case), draws=1)
    assert trace.passed, trace.evaluation.log
    assert trace.facts["solver"] != "compiler"
