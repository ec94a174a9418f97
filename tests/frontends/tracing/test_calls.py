"""What a compiled function takes and gives, when it is traced again, and what it refuses."""

import collections
import copy
import dataclasses
import math
import pickle
import re
import sys
import threading
import traceback
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tirx_cuda as tc
from tests.frontends.tracing.support import agrees, newer_dynamo, seeded  # noqa: F401
from tests.support import ROOT
from tirx_cuda.frontends.tracing import compat

SCALE = 2.0


def test_nested_arguments_and_results():
    def function(pair, options, *, flip=False):
        total = pair[0] + pair[1] * options["scale"]
        return {"total": total.flip(0) if flip else total, "size": (len(total), None), "top": total.max(0)}

    compiled, args = tc.compile(function, "interpreter"), ([torch.randn(3), torch.randn(3)], {"scale": 3})
    for flip in (False, True):
        torch.testing.assert_close(compiled(*args, flip=flip), function(*args, flip=flip))
    assert compiled(*args)["top"].indices == function(*args)["top"].indices
    assert compiled.__name__ == "function"


def test_it_is_traced_at_most_once_for_each_signature(monkeypatch):
    traces, follow = [], compat.follow
    monkeypatch.setattr(compat, "follow", lambda *args: traces.append(args) or follow(*args))

    def function(x, scale):
        return x / scale

    compiled, x = tc.compile(function, "interpreter"), torch.ones(4, 4)
    calls = [(x, 2.0), (x.T, 2.0), (x.half(), 2.0), (x[1:], 2.0), (x, 0.0), (x, -0.0), (x, math.nan), (x, 2)]
    for most in (len(calls), 0):
        traces.clear()
        for args in calls:
            torch.testing.assert_close(compiled(*args), args[0] / args[1], equal_nan=True)
        assert bool(most) <= len(traces) <= most


def test_python_may_compute_with_a_number_and_branch_on_it():
    def function(x, scale):
        return x * (math.sqrt(scale) if scale else 5)

    compiled = tc.compile(function, "interpreter")
    for scale in (4.0, 0.0, 9.0, 4.0):
        agrees(function, torch.randn(3), scale, compiled=compiled)


@pytest.mark.slow
def test_a_module_never_goes_stale():
    module = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.LeakyReLU()).eval()
    for function in (module, module.forward, lambda x: module(x)):
        compiled = tc.compile(function, "interpreter")
        changes = [
            lambda: module[0].weight.data.mul_(2),
            lambda: setattr(module[0].weight, "data", torch.randn(4, 4).T),
            lambda: setattr(module[0], "bias", nn.Parameter(torch.randn(4))),
            lambda: module.load_state_dict({"1.running_mean": torch.randn(4)}, strict=False, assign=True),
            lambda: setattr(module[2], "negative_slope", module[2].negative_slope + 0.3),
            lambda: module.append(nn.Softsign()),
            lambda: module[0].register_forward_hook(lambda _module, _args, y: y + 1),
            module.double,
            module.float,
        ]
        for change in [lambda: None, *changes]:
            change()
            agrees(function, torch.randn(3, 4, dtype=module[0].weight.dtype), compiled=compiled)


def test_nor_does_anything_else_that_it_closes_over(monkeypatch):
    @dataclasses.dataclass
    class Settings:
        shift: float

    weight, table, settings, space = (
        torch.ones(3),
        {"bias": [torch.ones(3)]},
        Settings(1),
        types.ModuleType("m"),
    )
    space.power = 2

    def helper(x):
        return x * SCALE

    @torch.no_grad()
    def function(x):
        return helper(x) ** space.power * weight + table["bias"][0] + settings.shift

    compiled, x = tc.compile(function, "interpreter"), torch.randn(3)
    agrees(function, x, compiled=compiled)
    weight = torch.randn(3)
    agrees(function, x, compiled=compiled)
    for change in (
        lambda: table["bias"].insert(0, torch.randn(3)),
        lambda: setattr(settings, "shift", 7),
        lambda: setattr(space, "power", 3),
        lambda: monkeypatch.setattr(sys.modules[__name__], "SCALE", 5.0),
    ):
        change()
        agrees(function, x, compiled=compiled)


def test_nor_do_classes_slots_and_other_containers():
    inherited = getter = static = 1.0

    class Base(nn.Module):
        shared = 1.0

        def forward(self, x):
            return x * inherited + self.shared + self.computed + self.helper() + rest()

    class Derived(Base):
        computed = property(lambda self: getter)
        helper = staticmethod(lambda: static)

    @dataclasses.dataclass(slots=True)
    class Slotted:
        value: float

    def rest():
        sizes = len(seen) + len(todo) + 5 * len(done)
        return slotted.value + queue[0] + table.get("a", 0) + rest.extra + sizes

    slotted, queue, table, seen, todo, done = Slotted(1), collections.deque([1]), {"a": 2}, {1}, [3], []
    rest.extra, module, x = 0, Derived(), torch.randn(3)
    compiled, results = tc.compile(module, "interpreter"), []

    def check():
        results.append(agrees(module, x, compiled=compiled)[0].item())

    check()
    inherited = 2.0
    check()
    getter = 2.0
    check()
    static = 2.0
    check()
    for change in (
        lambda: setattr(Base, "shared", 9.0),
        lambda: setattr(slotted, "value", 30),
        lambda: setattr(rest, "extra", 50),
        lambda: queue.appendleft(70),
        lambda: table.update(b=table.pop("a")),
        lambda: seen.add(2),
        lambda: done.append(todo.pop()),
        lambda: setattr(Derived, "forward", lambda self, x: -x),
    ):
        change()
        check()
    assert len(set(results)) == len(results)


def test_views_of_parameters_and_buffers():
    class Viewing(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.table = nn.Parameter(torch.randn(4, 4)), torch.randn(8, 4)
            self.attention, self.cache = nn.MultiheadAttention(4, 2), torch.zeros(2, 3, 4)

        def forward(self, x):
            x = x @ self.weight.t() + self.table[: len(x)] + self.weight.detach().chunk(4)[1]
            self.cache[1].add_(x.detach())
            return self.attention(x, x, x)[0], self.table[:, None]

    module, x = Viewing(), torch.randn(3, 4)
    eager, compiled = copy.deepcopy(module), tc.compile(module, "interpreter")
    for _ in range(2):
        results = compiled(x)
        torch.testing.assert_close((results, module.cache), (eager(x), eager.cache))
    assert results[1].data_ptr() == module.table.data_ptr()


def test_a_parameter_survives_a_function_that_would_replace_its_data():
    module, x = nn.Linear(2, 2), torch.ones(2)
    before = copy.deepcopy(module.state_dict())
    for function in (lambda x: setattr(module.bias, "data", x + 1), lambda x: module.half()(x.half())):
        with pytest.raises(tc.TraceError, match="cannot compile"):
            tc.compile(function, "interpreter")(x)
        torch.testing.assert_close(module.state_dict(), before)


def test_autocast_and_the_default_dtype_are_followed():
    def function(x):
        return x @ x, torch.ones(2)

    compiled, x = tc.compile(function, "interpreter"), torch.randn(4, 4)
    agrees(function, x, compiled=compiled)
    with torch.autocast("cpu"):
        assert agrees(function, x, compiled=compiled)[0].dtype == torch.bfloat16
    torch.set_default_dtype(torch.float64)
    try:
        agrees(function, x, compiled=compiled)
    finally:
        torch.set_default_dtype(torch.float32)


def test_literals():
    def function(x):
        counts = torch.tensor([1.0, 2.0, 3.0])
        counts += x  # which must not change the next call's
        return counts * torch.tensor(2).item() + 2 ** torch.arange(3), x[[2, 0]]

    compiled = tc.compile(function, "interpreter")
    for _ in range(2):
        agrees(function, torch.randn(3), compiled=compiled)


def test_a_compiled_function_inside_another_is_part_of_its_plan():
    inner = tc.compile(torch.exp, "cpu")
    outer = tc.compile(lambda x: inner(x + 1) * 2, "interpreter")
    agrees(lambda x: (x + 1).exp() * 2, torch.randn(5), compiled=outer)
    assert len(outer.plan(torch.randn(5)).schedule.work_items) == 1


def test_it_pickles_without_its_traces():
    module, x = nn.Linear(3, 2), torch.randn(3)
    compiled = tc.compile(module, "interpreter", "sm_80")
    compiled(x)
    agrees(module, x, compiled=pickle.loads(pickle.dumps(compiled)))


def test_threads_share_it():
    compiled, results = tc.compile(lambda x: x.cumsum(0), "interpreter"), {}
    threads = [
        threading.Thread(target=lambda n=n: results.update({n: compiled(torch.ones(n % 3 + 1))[-1].item()}))
        for n in range(8)
    ]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert results == {n: n % 3 + 1 for n in range(8)}


@torch.library.custom_op("tirx_cuda_tests::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x + 1


@pytest.mark.parametrize(
    ("function", "message", "data_dependent"),
    [
        (lambda x: x if x.sum() > 0 else -x, "depend on a tensor's values", True),
        (lambda x: x * x[0].item(), "aten.item", True),
        (lambda x: x[None][x.long()[0].item(), [0]], "values", True),
        (lambda x: x[x > 0], "aten.index", True),
        (lambda x: x.nonzero(), "aten.nonzero", True),
        (lambda x: x.tolist(), "values", True),
        (lambda x: x.lgamma(), "aten.lgamma", False),
        (lambda x: torch.fft.fft(x), "aten.fft_fft", False),
        (lambda x: F.dropout(x), "random numbers", False),
        (lambda x: x.normal_(), "random numbers", False),
        (lambda x: opaque(x), "tirx_cuda_tests..?opaque", False),
        (lambda x: x.view(torch.int16).add_(1), "another dtype", False),
        (lambda x: x.as_strided((2,), (1,), 1), "storage_offset", False),
    ],
)
def test_a_refusal_names_the_op_and_the_line(function, message, data_dependent):
    x = torch.ones(4)
    with pytest.raises(tc.TraceError, match=message) as caught:
        tc.compile(function, "interpreter")(x)
    assert str(caught.value).startswith(f"{__file__}:{function.__code__.co_firstlineno}: ")
    assert caught.value.data_dependent is data_dependent
    assert x.equal(torch.ones(4))


@pytest.mark.parametrize(
    ("function", "argument", "message"),
    [
        (torch.neg, torch.ones(2, dtype=torch.complex64), "complex64"),
        (torch.neg, torch.ones(2).to_sparse(), "sparse"),
        (torch.neg, torch.ones(2)._neg_view(), "negated"),
        (torch.neg, torch.ones(2, device="meta"), "meta tensor has no values"),
        (lambda x: torch.mul(x, 3, out=torch.empty(0)), torch.ones(2), "out="),
        (lambda x: x.unsqueeze_(0), torch.ones(2), "shape or strides"),
        (lambda x: setattr(x, "data", x + 1), torch.ones(2), "replaces a tensor's .data"),
        (lambda x, w=torch.ones(2, 3): w.t_() + x, torch.ones(2), "shape or strides"),  # noqa: B008
        (tc.epilogue("def f(accum): return -accum"), torch.ones(2), "cannot trace <epilogue f"),
        (3, torch.ones(2), "not int"),
    ],
)
def test_what_cannot_go_in_or_come_out(function, argument, message):
    with pytest.raises(tc.Error, match=message):
        tc.compile(function, "interpreter")(argument)


@newer_dynamo
def test_tensors_may_be_stored_in_the_user_s_objects():
    class Caching(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(1))
            self.history = []

        def forward(self, x):
            self.seen, self.last = torch.cat([self.seen, x]), x
            self.history.append((x,))
            Caching.latest = x
            return self.seen

    module = Caching()
    compiled = tc.compile(module, "interpreter")
    for x in (torch.tensor([1.0]), torch.tensor([2.0])):
        compiled(x)
    assert (module.seen.tolist(), len(module.history)) == ([0, 1, 2], 2)
    assert module.last is Caching.latest is x


def test_the_function_s_own_errors_are_raised_as_they_are():
    def checked(x):
        if x.ndim != 2:
            raise KeyError("a matrix", 2)
        return x + torch.ones(3)

    with pytest.raises(KeyError, match=r"'a matrix'.* 2"):
        tc.compile(checked, "interpreter")(torch.ones(2))
    with pytest.raises(RuntimeError, match="broadcast") as caught:
        tc.compile(checked, "interpreter")(torch.ones(2, 2))
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(caught.tb)]
    assert (__file__, checked.__code__.co_firstlineno + 3) in places


def test_torch_s_encoder_layer_leaves_its_fast_path():
    with torch.no_grad():
        agrees(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval(), torch.randn(1, 2, 8))


def test_an_op_that_holds_functions_is_refused_by_name():
    with pytest.raises(tc.TraceError, match="cannot compile cond") as caught:
        tc.compile(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), "interpreter")(
            torch.ones(2)
        )
    assert caught.value.data_dependent


def test_an_op_s_own_assertion_is_checked_when_it_runs():
    compiled = tc.compile(lambda x: torch._assert_async(x.sum() > 0, "too small") or -x, "interpreter")
    assert compiled(torch.tensor([3, 0])).tolist() == [-3, 0]
    with pytest.raises(tc.GraphError, match="too small"):
        compiled(torch.tensor([-4, 0]))


def test_one_hot_checks_its_classes():
    compiled = tc.compile(lambda x: F.one_hot(x, 4), "interpreter")
    assert compiled(torch.tensor([3, 0])).tolist() == [[0, 0, 0, 1], [1, 0, 0, 0]]
    for wrong in (4, -1):
        with pytest.raises(tc.GraphError, match="one_hot"):
            compiled(torch.tensor([wrong, 0]))
    with pytest.raises(tc.TraceError, match="depend on a tensor's values"):
        tc.compile(F.one_hot, "interpreter")(torch.tensor([3, 0]))


def test_a_bad_index_is_reported_at_its_line_when_it_runs():
    def function(table, index):
        return table[index]

    compiled = tc.compile(function, "interpreter")
    agrees(function, torch.randn(3), torch.tensor([2, -3]), compiled=compiled)
    with pytest.raises(IndexError, match=f"{__file__}:{function.__code__.co_firstlineno + 1}"):
        compiled(torch.randn(3), torch.tensor([3, 0]))


def test_only_one_file_uses_torch_s_private_modules():
    files = (ROOT / "tirx_cuda" / "frontends").rglob("*.py")
    private = re.compile(r"\b(torch|fx)(?!\.ops)[\w.]*(\.| import )_[^_]")
    users = [file.name for file in files if private.search(file.read_text())]
    assert sorted(users) == ["compat.py"]
