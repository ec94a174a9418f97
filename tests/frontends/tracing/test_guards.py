"""Whatever a compiled function reads may change between calls. It then gives eager's result, or a refusal."""

import argparse
import array
import collections
import contextlib
import contextvars
import dataclasses
import enum
import functools
import itertools
import logging
import os
import random
import sys
import threading
import time
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tirx_cuda as tc
from tests.frontends.tracing.support import agrees, newer_dynamo

SETTING = 2.0


def attribute(owner, name="value"):
    return lambda: getattr(owner, name, 1.0), functools.partial(setattr, owner, name)


def item(owner, key=0):
    return lambda: owner[key], functools.partial(owner.__setitem__, key)


def closure():
    value = 1.0

    def change(new):
        nonlocal value
        value = new

    return lambda: value, change


def default(field):
    def read(first=1.0, *, second=1.0):
        return first + second

    return read, lambda new: setattr(read, field, (new,) if field == "__defaults__" else {"second": new})


def reloaded_code():
    def read():
        return 1.0

    return read, lambda new: setattr(read, "__code__", eval(f"lambda: {new}").__code__)


def replaced(make, read):
    """A setting that cannot be changed, and so is made anew."""
    held = [make(1.0)]
    return lambda: read(held[0]), lambda new: held.__setitem__(0, make(new))


def run_from_text(name):
    names = {"__name__": name, "value": 1.0}
    exec("def read(): return value", names)
    return names["read"], functools.partial(names.__setitem__, "value")


def nested_module():
    package = types.ModuleType("package")
    package.settings = types.ModuleType("package.settings")
    package.settings.value = 1.0
    return lambda: package.settings.value, functools.partial(setattr, package.settings, "value")


def class_attribute():
    base = type("Base", (), {"value": 1.0})
    instance = type("Derived", (base,), {})()
    return lambda: instance.value, functools.partial(setattr, base, "value")


def method(on_class):
    instance = type("Owner", (nn.Module,), {"forward": lambda self: 1.0})()

    def change(new):
        (type(instance) if on_class else instance).forward = lambda *_: new

    return lambda: instance(), change


def constructor():
    kind = type("Made", (), {"__init__": lambda self: setattr(self, "value", 1.0)})
    return lambda: kind().value, lambda new: setattr(kind, "__init__", lambda x: setattr(x, "value", new))


def hook():
    module, handles = nn.Identity(), []

    def change(new):
        while handles:
            handles.pop().remove()
        if new % 2:
            handles.append(module.register_forward_hook(lambda *_: torch.tensor(new)))

    return lambda: module(torch.ones(())), change


def parameter_data():
    module = nn.Linear(1, 1)

    def change(new):
        module.bias.data = torch.full((1, int(new) % 3 + 1), new, dtype=torch.float64 if new % 2 else None)

    return lambda: module.bias.sum(), change


def from_numpy(convert):
    data = np.ones(1, "f")
    return lambda: convert(data), data.fill


def collection(kind, add):
    items = kind()
    return lambda: len(items) + sum(items), lambda new: getattr(items, add)(new)


def dict_order():
    table = collections.OrderedDict(a=2.0, b=3.0, c=5.0)
    return lambda: next(iter(table.values())), lambda _: table.move_to_end(next(iter(table)))


def partial_keywords():
    read = functools.partial(lambda value: value, value=1.0)
    return read, functools.partial(read.keywords.__setitem__, "value")


def frozen_dataclass():
    held = dataclasses.make_dataclass("Frozen", ["value"], frozen=True)(1.0)
    return lambda: held.value, functools.partial(object.__setattr__, held, "value")


def context_variable():
    variable = contextvars.ContextVar("setting", default=1.0)
    return lambda: variable.get(), variable.set


def cached():
    read, change = closure()
    read = functools.lru_cache(read)
    return lambda: read(), lambda new: (change(new), new % 2 or read.cache_clear())


def patched_torch():
    return lambda: F.softsign(torch.ones(())), lambda new: setattr(F, "softsign", lambda x: x * new)


def enum_member():
    member = enum.Enum("Kind", ["ONLY"]).ONLY
    member.scale = 1.0
    return attribute(member, "scale")


def config():
    return attribute(pytest.importorskip("transformers").PretrainedConfig(value=1.0))


# Each gives a function that reads some state, and one that changes it. These must be seen.
SEEN = {
    "global": lambda: (lambda: SETTING, functools.partial(setattr, sys.modules[__name__], "SETTING")),
    "global of no module": lambda: run_from_text("never_imported"),
    "global under a module's name": lambda: run_from_text("torch"),
    "closure": closure,
    "argparse": lambda: attribute(argparse.Namespace(value=1.0)),
    "attribute that is added": lambda: attribute(types.SimpleNamespace()),
    "slot": lambda: attribute(dataclasses.make_dataclass("Slotted", ["value"], slots=True)(1.0)),
    "frozen dataclass": frozen_dataclass,
    "class attribute": class_attribute,
    "module's attribute": lambda: attribute(nn.Identity()),
    "parameter's attribute": lambda: attribute(nn.Parameter(torch.ones(1))),
    "function's attribute": lambda: attribute(lambda: None),
    "nested module": nested_module,
    "default": lambda: default("__defaults__"),
    "keyword default": lambda: default("__kwdefaults__"),
    "partial": partial_keywords,
    "reloaded code": reloaded_code,
    "class's method": lambda: method(True),
    "object's method": lambda: method(False),
    "constructor": constructor,
    "attribute added to a module": lambda: attribute(types.ModuleType("empty")),
    "lru_cache": cached,
    "hook": hook,
    "parameter's data": parameter_data,
    "long list": lambda: item([1.0] * 5000),
    "dict": lambda: item({"a": 1.0}, "a"),
    "dict's order": dict_order,
    "deque": lambda: collection(collections.deque, "appendleft"),
    "set": lambda: collection(set, "add"),
    "named tuple": lambda: replaced(collections.namedtuple("Pair", "value"), lambda x: x.value),
    "NumPy number": lambda: replaced(np.float64, lambda x: x if x > 4 else -x),
    "from_numpy": lambda: from_numpy(torch.from_numpy),
    "torch.tensor of an array": lambda: from_numpy(torch.tensor),
    "environment": lambda: (
        lambda: float(os.environ.get("TIRX_CUDA_TEST_SETTING", "1")),
        lambda new: os.environ.update(TIRX_CUDA_TEST_SETTING=str(new)),
    ),
    "patched torch": patched_torch,
}
SEEN_OR_REFUSED = {
    "array's element": lambda: from_numpy(lambda x: float(x[0])),
    "array.array": lambda: item(array.array("d", [1.0])),
    "bytearray": lambda: (lambda b: (lambda: b[0], lambda new: b.__setitem__(0, int(new))))(bytearray(1)),
    "thread's own": lambda: attribute(threading.local()),
    "context variable": context_variable,
    "logger's level": lambda: (lambda x: (lambda: x.level, lambda n: x.setLevel(int(n))))(logging.Logger("")),
    "enum's attribute": enum_member,
    "tensor's value": lambda: (lambda x: (lambda: x.item(), x.fill_))(torch.ones(())),
    "default dtype": lambda: (
        lambda: torch.finfo(torch.get_default_dtype()).bits,
        lambda new: torch.set_default_dtype(torch.float64 if new % 2 else torch.float32),
    ),
    "number of threads": lambda: (torch.get_num_threads, lambda new: torch.set_num_threads(int(new) % 2 + 1)),
}


@pytest.fixture(autouse=True)
def _restored(monkeypatch):
    monkeypatch.setattr(F, "softsign", F.softsign)
    monkeypatch.setenv("TIRX_CUDA_TEST_SETTING", "1")
    threads = torch.get_num_threads()
    yield
    torch.set_default_dtype(torch.float32)
    torch.set_num_threads(threads)


def follows(states, choose, changes):
    """Raises unless a function of these states has eager's result after each of some random changes."""
    reads, x = [read for read, _ in states], torch.ones(2)

    def function(x):
        return [x * read() for read in reads]

    compiled = tc.compile(function, "interpreter")
    for new in [None, *(choose.sample(range(2, 9), changes) if len(states) > 1 else (5, 2))]:
        if new is not None:
            choose.choice(states)[1](float(new))
        agrees(function, x, compiled=compiled)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("kind", [*SEEN, pytest.param("config", marks=pytest.mark.slow)])
def test_a_setting_is_seen(kind):
    follows([SEEN.get(kind, config)()], random.Random(0), 2)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("seed", range(6))
def test_random_changes_give_eager_s_result_or_a_refusal(seed):
    choose = random.Random(seed)
    follows([make() for make in choose.sample(list(SEEN.values()), 4)], choose, 6)
    for make in list(SEEN_OR_REFUSED.values())[seed::6]:
        try:
            follows([make()], choose, 2)
        except tc.TraceError as error:
            assert __file__ in str(error)  # noqa: PT017 - a right result would do as well


@pytest.mark.parametrize("read", [time.time, np.random.rand, lambda: random.choice([1, 2])])
def test_what_cannot_be_guarded_is_refused(read):
    with pytest.raises(tc.TraceError, match=__file__):
        tc.compile(lambda x: x * read(), "interpreter")(torch.ones(2))


def test_a_random_number_is_never_compiled_in(tmp_path):
    """Newer releases of Dynamo draw it again for each call."""
    compiled, x = tc.compile(lambda x: x * random.random(), "interpreter"), torch.ones(())
    with contextlib.suppress(tc.TraceError):
        assert len({compiled(x).item() for _ in range(3)}) == 3
    with pytest.raises(tc.TraceError):
        compiled.export(tmp_path / "f.tirx", x)


@newer_dynamo
def test_python_s_side_effects_happen_at_each_call_and_only_then(capsys, tmp_path):
    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.position, self.rows, self.history = 0, torch.zeros(3), []
            self.counter = itertools.count(10)

        def forward(self, x):
            print("position", self.position, x.shape)
            self.rows[self.position] = x + next(self.counter)
            self.position += 1
            self.history.append(x * 2)
            return self.rows + 0

    module = Cache()
    compiled = tc.compile(module, "interpreter")
    compiled.plan(torch.tensor(0.0))
    with pytest.raises(tc.TraceError, match="changes Python's state"):
        compiled.export(tmp_path / "f.tirx", torch.tensor(0.0))
    assert [compiled(torch.tensor(x)) for x in (1.0, 2.0, 3.0)][-1].tolist() == [11, 13, 15]
    assert (module.position, [x.item() for x in module.history]) == (3, [2, 4, 6])
    assert capsys.readouterr().out.splitlines() == [f"position {n} torch.Size([])" for n in range(3)]


def test_a_cached_tensor_is_the_cache_s_own():
    owner = nn.Identity()

    @functools.cache
    def total(owner, size):
        return torch.zeros(size)

    compiled = tc.compile(lambda x: total(owner, len(x)).add_(x) * 1, "interpreter")
    assert [compiled(torch.ones(1)).item() for _ in range(3)] == [1, 2, 3]
    total.cache_clear()
    assert compiled(torch.ones(1)).item() == 1


def test_the_sign_of_a_zero_is_seen():
    settings, x = types.SimpleNamespace(plain=0.0, pair=(1.0, 0.0)), torch.ones(1)

    def function(x, options):
        return 1 / (x * options["zero"]), 1 / (x * settings.plain), 1 / (x * settings.pair[1])

    compiled, options = tc.compile(function, "interpreter"), {"zero": 0.0}
    for change in ({}, {"plain": -0.0}, {"pair": (1.0, -0.0)}):
        vars(settings).update(change)
        agrees(function, x, options, compiled=compiled)
    agrees(function, x, {"zero": -0.0}, compiled=compiled)


def test_a_global_of_no_module_is_written():
    names = {"__name__": "never_imported", "calls": 0}
    exec("def f(x):\n    global calls\n    calls += 1\n    return x * calls", names)
    compiled = tc.compile(names["f"], "interpreter")
    assert [compiled(torch.ones(())).item() for _ in range(3)] == [1, 2, 3]
    assert names["calls"] == 3


def test_numpy_s_numbers_are_numbers():
    width = np.int64(2)

    def function(x, scale):
        return x.view(int(np.prod(x.shape)) // width, width) / np.sqrt(x.shape[0]) * (scale if scale else 1)

    agrees(function, torch.arange(6.0).view(2, 3), np.float32(0.5))


def test_any_number_of_shapes():
    compiled = tc.compile(lambda x: x.cumsum(0), "interpreter")
    for size in range(1, 12):
        assert compiled(torch.ones(size))[-1] == size


def test_a_constant_in_builtins_is_seen(monkeypatch):
    function = tc.compile(lambda x: x * ADDED_TO_BUILTINS, "interpreter")  # noqa: F821
    for value in (2.0, 3.0):
        monkeypatch.setattr("builtins.ADDED_TO_BUILTINS", value, raising=False)
        monkeypatch.setattr(torch._dynamo.trace_rules._builtin_constant_ids, "function_ids", None)  # a cache
        assert function(torch.ones(1)).item() == value
