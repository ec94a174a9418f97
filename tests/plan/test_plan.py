"""Plans: their fields, their validation, and how they are shown."""

import json
import random
import shutil

import pytest
import torch

import tirx_cuda as tc
from tests.devices.support import kinds
from tests.devices.test_every_device import scale_and_flip
from tests.support import STORED
from tirx_cuda.plan import describe, fusion


def tensor(*shape, dtype=torch.float32):
    return tc.Tensor(torch.ones(shape, dtype=dtype), "interpreter", arch="sm_90a")


def everything():
    """A plan with every kind of work item and cluster, and an update."""
    x, q, table = tensor(4, 8), tensor(1, 1, 16, 64, dtype=torch.float16), tensor(8, 8)
    table.set(table.T + 1)
    y, _ = tc.kernel_call(
        scale_and_flip, x.exp(), tc.Output((4, 8), "float32"), 2.0, tc.Output((32,), "int32")
    )
    y = tc.iterate(lambda y: y * 0.5, (y @ table).relu().cumsum(1).softmax(-1), steps=3)
    first, *rest = (y * y).sum(0), (q @ q.mT).softmax(-1) @ q, (q + 1).tanh(), x.T.contiguous(), table
    return first.plan(*rest)


def test_every_kind_of_work_and_cluster():
    plan = everything()
    assert set(kinds(plan)) == {
        "elementwise_single", "shape", "dot_general", "reduction", "iterate", "scan",
        "elementwise_fusion", "row_pipeline", "flash_attention", "kernel_call",
    }  # fmt: skip
    assert {cluster.kind for cluster in plan.fusion.clusters} == {
        "elementwise", "dot_epilogue", "reduction_input", "row_pipeline", "flash_attention",
    }  # fmt: skip
    assert tc.Plan.from_json(plan.to_json()) == plan


def test_a_plan_of_version_1_opens():
    text = (STORED / "plan_1.json").read_text()
    plan = tc.Plan.from_json(text)
    assert json.loads(plan.to_json()) == json.loads(text)
    assert len(set(kinds(plan))) == 10
    assert "scale_and_flip" in str(plan)


def test_the_fields_of_a_small_plan():
    x, bias = tensor(4, 8), tensor(8, dtype=torch.float16)
    data = json.loads((x * x + bias).plan().to_json())
    assert [node["op"] for node in data["graph"]["nodes"]] == ["input", "input", "mul", "cast", "view", "add"]
    assert data["version"] == 1
    assert data["fusion"] == {
        "clusters": [{"ops": [2, 3, 5], "kind": "elementwise"}],
        "elided": [4],
        "fused_op_count": 3,
        "max_cluster_len": 3,
    }
    (item,) = data["schedule"].pop("work_items")
    assert len(data["schedule"].pop("buffers")) == 3
    assert data["schedule"] == {
        "single_work_count": 0,
        "fusion_work_count": 1,
        "kernel_call_work_count": 0,
        "scheduled_op_count": 3,
        "total_static_elements": 32,
    }
    assert item.pop("resources") == {
        "element_count": 32,
        "element_size": 4,
        "op_count": 3,
        "external_input_value_count": 2,
        "external_operand_count": 4,
        "chain_operand_count": 1,
        "static_read_bytes": 128 + 16,
        "static_write_bytes": 128,
        "static_total_bytes": 272,
        "estimated_element_ops": 32 + 8 + 32,
        "static_bytes_complete": True,
        "element_ops_per_kib": 72 * 1024 / 272,
    }
    assert item == {
        "id": 0, "kind": "elementwise_fusion", "root": 5, "ops": [2, 3, 5], "output_value": 5,
        "dtype": "float32", "rank": 2, "element_count": 32, "reads": [0, 1],
        "writes": [{"value": 5, "buffer": 2}],
    }  # fmt: skip


def test_estimates_for_no_bytes_and_for_bytes_that_depend_on_data():
    (empty,) = (tensor(0, 3) + 1).plan().schedule.work_items
    assert (empty.resources.static_total_bytes, empty.resources.element_ops_per_kib) == (0, 0)
    (gather,) = tensor(100, 8)[[1, 2]].plan().schedule.work_items
    assert not gather.resources.static_bytes_complete
    assert gather.resources.static_read_bytes == 2 * 32 + 16


def test_dead_buffers_are_used_again():
    x, weight = tensor(8, 64), tensor(64, 64)
    for _ in range(20):
        x = (x @ weight).softmax(-1)
    plan = x.plan()
    assert len(plan.schedule.work_items) == 40
    assert sum(buffer.input is None for buffer in plan.schedule.buffers) == 2


def ops(plan):
    return [node["op"] for node in json.loads(plan.to_json())["graph"]["nodes"]]


def test_rewrites():
    x = tensor(4, 8)
    assert ops(((x + 1).exp() * (x + 1).exp()).plan()) == ["input", "scalar", "add", "exp", "mul"]
    constant = (tc.Tensor.full((4, 8), 2.0, device="interpreter", arch="sm_90a") * 3).exp()
    assert ops((x + constant).plan()) == ["input", "scalar", "view", "add"]
    assert ops(x.T.unsqueeze(0)[:, 2:].transpose(1, 2)[0, ::2].exp().plan()) == ["input", "view", "exp"]
    assert ops(x.T.T.reshape(32).reshape(4, 8).exp().plan()) == ["input", "exp"]
    assert ops(x.max(1).values.plan()) == ["input", "max"]


def test_unfused_each_op_is_an_item():
    plan = tensor(4, 8).softmax(-1).plan(fuse=False)
    assert not plan.fusion.clusters
    assert all(len(item.ops) == 1 for item in plan.schedule.work_items)


def test_outputs_that_share_work_share_a_launch():
    x = tensor(4, 64) + 1
    mean = x.mean(-1, True)
    assert kinds((x - mean).plan(mean, x.half())) == ["row_pipeline"]


def test_outputs_that_share_an_input_share_a_launch():
    x = tensor(4, 64)
    plan = x.exp().plan(x * 2, x.amax(1), x.sum(1))
    assert (kinds(plan), plan.static_total_bytes) == (["row_pipeline"], 3 * 1024 + 2 * 16)


def test_repeated_shifts_do_not_multiply_the_work():
    x = tensor(200)
    for _ in range(60):
        x = x[1:] + x[:-1]
    assert len(x.plan().schedule.work_items) <= 20
    assert x.tolist() == [2.0**60] * 140


def test_repeated_shuffles_do_not_multiply_the_indices():
    data = torch.arange(24.0).reshape(6, 4)
    x = tc.Tensor(data, "cpu")
    for _ in range(30):
        data, x = data.T.reshape(6, 4) + 1, x.T.reshape(6, 4) + 1
    assert 3 <= len(x.plan().schedule.work_items) <= 6
    assert x.tolist() == data.tolist()


def test_a_value_with_many_users_is_planned_in_linear_work(monkeypatch):
    final, calls = fusion.Group.final.fget, []
    monkeypatch.setattr(fusion.Group, "final", property(lambda group: calls.append(0) or final(group)))
    x = y = tensor(4, 4).exp()
    for _ in range(200):
        y = y @ x + x
    assert len(y.plan().schedule.work_items) == 201
    assert len(calls) < 20 * 200


def places(data, path=()):
    for key, value in data.items() if isinstance(data, dict) else enumerate(data):
        yield from places(value, (*path, key)) if isinstance(value, dict | list) else [((*path, key), value)]


def changed(text, path, value):
    data = holder = json.loads(text)
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = value
    return json.dumps(data)


def test_any_change_of_a_count_an_id_or_a_kind_is_refused():
    text = everything().to_json()
    data = json.loads(text)
    fields = [field for field in places(data) if field[0][0] != "graph" and field[0][-1] != "buffer"]
    for path, value in random.Random(0).sample(fields, 120):
        wrong = "scan" if value == "shape" else "shape" if isinstance(value, str) else (value or 0) + 1
        with pytest.raises(tc.InvalidPlan):
            tc.Plan.from_json(changed(text, path, not value if isinstance(value, bool) else wrong))


def test_damage_anywhere_gives_a_plan_or_invalid_plan():
    text, choose, refused = everything().to_json(), random.Random(1), 0
    for path, _ in choose.sample(list(places(json.loads(text))), 250):
        try:
            str(
                tc.Plan.from_json(changed(text, path, choose.choice([None, -1, 0, 10**30, 1.5, "x", [], {}])))
            )
        except tc.InvalidPlan:
            refused += 1
    assert refused > 180


def test_attributes_of_the_wrong_type_are_refused():
    text = everything().to_json()
    fields = [field for field in places(json.loads(text)) if "attrs" in field[0] and "inputs" not in field[0]]
    for path, _ in random.Random(2).sample(fields, 100):
        with pytest.raises(tc.InvalidPlan):
            tc.Plan.from_json(changed(text, path, {"name": 3}))


def test_a_loops_body_must_fit_its_inputs():
    data = json.loads(tc.iterate(lambda y: y * 0.5, tensor(4), steps=2).plan().to_json())
    (loop,) = (node for node in data["graph"]["nodes"] if node["op"] == "iterate")
    loop["attrs"][2].reverse()
    refused(data, "does not fit")


def chain():
    x = tensor(8, 8)
    y = x.cumsum(1)
    return json.loads((y.cumsum(1).cumsum(1) + y).plan().to_json())


def refused(data, reason):
    with pytest.raises(tc.InvalidPlan, match=reason):
        tc.Plan.from_json(json.dumps(data))


def test_ids_may_be_any_permutation():
    data = chain()
    for item, number in zip(data["schedule"]["work_items"], [2, 0, 3, 1], strict=True):
        item["id"] = number
    assert [item.id for item in tc.Plan.from_json(json.dumps(data)).schedule.work_items] == [2, 0, 3, 1]
    data["schedule"]["work_items"][0]["id"] = 0
    refused(data, "not a permutation")


def test_dependencies_must_be_ordered():
    data = chain()
    data["schedule"]["work_items"].reverse()
    refused(data, "before it is written")


def test_each_op_is_scheduled_once_or_elided():
    data = chain()
    data["fusion"]["elided"] = data["schedule"]["work_items"][2]["ops"]
    refused(data, "2 times")
    del data["schedule"]["work_items"][2]
    data["schedule"]["work_items"][2]["id"] = 2
    refused(data, "cannot be elided")
    data["fusion"]["elided"] = []
    refused(data, "0 times")


@pytest.mark.parametrize(
    ("item", "buffer", "reason"), [(2, 1, "overwrites value 1"), (1, 1, "it is using"), (2, 0, "an input")]
)
def test_a_write_must_not_clobber_a_live_value(item, buffer, reason):
    data = chain()
    data["schedule"]["work_items"][item]["writes"][0]["buffer"] = buffer
    refused(data, reason)


def as_one_item(result):
    """The unfused plan with all its items made one, and every count made right."""
    plan = result.plan(fuse=False)
    graph, last = plan._graph, plan.schedule.work_items[-1]
    elided = {graph.nodes[number] for number in plan.fusion.elided}
    task = describe.Task.of([op for task in plan._tasks for op in task.ops], graph.outputs, elided)
    items = [describe.work_item(graph, 0, task, [last.writes[0].buffer])]
    return tc.Plan(
        graph, describe.fusion(items, plan.fusion.elided), describe.schedule(items, plan.schedule.buffers)
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.cumsum(1).exp(),
        lambda x: x @ x @ x,
        lambda x: x.softmax(1) @ x,
        lambda x: (x @ x)[1:].exp(),
        lambda x: x.sum(1).sum(0),
        lambda x: x - x.sum(1),
        lambda x: tc.iterate(lambda y: y * y, x.exp(), steps=2),
    ],
)
def test_an_item_must_be_one_kernel(function):
    assert kinds(as_one_item(tensor(8, 8).softmax(1))) == ["row_pipeline"]
    with pytest.raises(tc.InvalidPlan, match="no kernel computes"):
        as_one_item(function(tensor(8, 8)))


def test_an_update_must_follow_the_readers_of_the_old_value():
    x = tensor(8, 8)
    old = x.cumsum(1)
    data = json.loads(x.set(2.0).plan(old).to_json())
    data["schedule"]["work_items"].reverse()
    refused(data, "overwrites value 0")


@pytest.mark.parametrize(
    "text", ["", "[]", "null", '{"version": 1}', '{"version": 2}', "[" * 10**5, b"\xff", None]
)
def test_what_is_no_plan_is_refused(text):
    with pytest.raises(tc.InvalidPlan):
        tc.Plan.from_json(text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plan_as_an_editor_saves_it(encoding):
    text = json.dumps(chain(), indent=2).replace("\n", "\r\n")
    assert tc.Plan.from_json(text.encode(encoding)) == tc.Plan.from_json("\ufeff" + text)


def test_a_plan_prints_as_a_table():
    lines = str(tensor(4, 8).softmax(-1).plan()).splitlines()
    assert " ".join(lines[2].split()) == "0 row_pipeline max sub exp sum div mul float32[4, 8] 128 128 1,600"


def test_a_plan_draws_with_its_clusters(tmp_path):
    plan = everything()
    plan.draw(tmp_path / "plan.dot")
    assert (tmp_path / "plan.dot").read_text().count("subgraph cluster_") == len(plan.schedule.work_items)
    for name in ("plan.xyz", "missing/plan.dot"):
        with pytest.raises(tc.FileError):
            plan.draw(tmp_path / name)


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
def test_a_notebook_shows_a_picture():
    assert "flash_attention</text>" in everything()._repr_svg_()


def test_without_graphviz_a_notebook_shows_the_table(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", "")
    assert everything()._repr_svg_() is None
    with pytest.raises(tc.FileError, match="Graphviz"):
        everything().draw(tmp_path / "plan.svg")
