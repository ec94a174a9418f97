"""Builds a kernel, runs it in the emulator and as Python, and shrinks a disagreement."""

import dataclasses
import runpy
import tempfile
from typing import TypeVar

import numpy as np
import tvm
from tvm.script import tirx as T

import tirx_cuda as tc
from scripts.fuzz import reference
from scripts.fuzz.generator import INTEGERS
from scripts.fuzz.syntax import COLUMNS, THREADS, Program, smaller_blocks

Float = TypeVar("Float", tc.f16, tc.bf16, tc.f32, tc.f64)

UNSPECIFIED = "unspecified"


@tc.register_codegen("cuda.fuzz.bump")
def bump(p: tc.ptr(tc.i32)) -> tc.i32:
    return tc.cpp("return *p = unsigned(*p) + 1;")


@tc.register_codegen("cuda.fuzz.bump_both")
def bump_both(p: tc.ptr(tc.i32)) -> tuple[tc.i32, tc.i32]:
    return tc.cpp("out0 = *p; out1 = *p = unsigned(*p) + 2;")


@tc.register_codegen("ptx.fuzz.next_pair")
def next_pair(a: tc.i32, b: tc.i32) -> tuple[tc.i32, tc.i32]:
    return tc.asm("mov.b32 $out0, $b; add.s32 $out1, $a, $b;")


@tc.register_codegen("ptx.fuzz.held")
def held(x: Float) -> Float:
    return tc.asm(f"mov.b{x.type.name[-2:]} $out, $x;")


@tc.register_codegen("cuda.fuzz.small", pure=True)
def small(x: tc.f32) -> tc.f32:
    return tc.cpp("return fabsf(x) < 100 ? fabsf(x) : 1;")


_NAMES = {"T": T, **{name: globals()[name] for name in reference.INTRINSICS}}


def _samples(random: np.random.Generator, name: str) -> np.ndarray:
    shape, dtype = (THREADS, COLUMNS), reference.dtype_named(name)
    if name == "bool":
        return random.random(shape) < 0.5
    if name in INTEGERS:
        limits = np.iinfo(dtype)
        anything = random.integers(limits.min, limits.max, shape, dtype, endpoint=True)
        special = random.choice(np.array([0, 1, 2, 5, limits.max, limits.max - 1, limits.min], dtype), shape)
    else:
        anything = (random.normal(size=shape) * 10).astype(dtype)
        special = random.choice([0, -0.0, 1, -1, 0.1, 3, 0.3, np.inf, -np.inf, np.nan], shape).astype(dtype)
    return np.where(random.random(shape) < 0.5, anything, special)


def _aligned_copy(array: np.ndarray) -> np.ndarray:
    memory = np.empty(array.nbytes + 64, np.uint8)
    copy = memory[-memory.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _parsed(program: Program) -> tvm.tirx.PrimFunc:
    """TVMScript reads a function's text from its file."""
    with tempfile.NamedTemporaryFile("w", suffix=".py") as file:
        file.write(str(program))
        file.flush()
        return runpy.run_path(file.name, _NAMES)["kernel"]


def verdict(program: Program) -> str | None:
    """None if the two agree. Otherwise what went wrong, with its kind before the first colon."""
    for attempt in range(8):
        random = np.random.default_rng([program.seed, attempt])
        inputs, n = (
            [_samples(random, name) for name in program.buffers.values()],
            int(random.integers(-4, 40)),
        )
        expected = [array.copy() for array in inputs]
        try:
            reference.run(program, expected, n)
            break
        except reference.Unspecified:
            continue
    else:
        return UNSPECIFIED
    results = list(map(_aligned_copy, inputs))
    try:
        function = _parsed(program)
        if program.is_reparsed:
            function = tvm.script.from_source(function.script())
        tc.build(function, program.arch)(*results, n)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    for name, got, right in zip(program.buffers, results, expected, strict=True):
        bits = f"u{got.itemsize}"
        with np.errstate(invalid="ignore"):
            wrong = np.argwhere((got.view(bits) != right.view(bits)) & ((got == got) | (right == right)))
        if len(wrong):
            at = tuple(map(int, wrong[0]))
            return f"wrong result: {name}{list(at)} is {got[at]}, and Python gives {right[at]}"
    return None


def shrink(program: Program, failure: str) -> tuple[Program, str]:
    """A program that fails in the same way, from which no statement or operand can be taken."""
    kind, tried = failure.partition(":")[0], 0
    while True:
        candidates = list(smaller_blocks(program.body))
        for turn in range(len(candidates)):  # it goes on from where the last one was found
            index = (tried + turn) % len(candidates)
            smaller = dataclasses.replace(program, body=candidates[index])
            try:
                found = verdict(smaller)
            except (NameError, SyntaxError):  # it lost a declaration, or the loop around a `break`
                continue
            if found and found.partition(":")[0] == kind and "Undefined variable" not in found:
                program, failure, tried = smaller, found, index
                break
        else:
            return program, failure
