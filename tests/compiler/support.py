"""Kernels given as text, which also runs as plain Python and so says what they mean."""

import runpy
import tempfile
import textwrap

import numpy as np
import torch
import tvm
from tvm.script import tirx as T

import tirx_cuda as tc
from scripts.fuzz import judge
from scripts.fuzz.syntax import Node, Program

BUFFERS = {"C": "int32", "A": "float32", "B": "float32", "D": "int8"}


def disagreement(text, scheduled=False, reparsed=False, **buffers):
    """Each of two threads `t` has a row of 32 in each buffer, and `n` is an int32. None if all is right."""
    body = (Node(textwrap.dedent(text).strip().replace("{", "{{").replace("}", "}}")),)
    return judge.verdict(Program(1, BUFFERS | buffers, body, scheduled, reparsed, "sm_90a"))


def parse(text, **names):
    with tempfile.NamedTemporaryFile("w", suffix=".py") as file:
        file.write(textwrap.dedent(text))
        file.flush()
        return runpy.run_path(file.name, {"T": T, "tvm": tvm, **names})["kernel"]


def in_threads(parameters, text, threads=1, scheduled=False, **names):
    """A kernel of one block. Its body starts at line 6."""
    start = f"T.device_entry()\n    T.cta_id([1])\n    t = T.thread_id([{threads}])\n"
    if scheduled:
        start = f'\n\n    for t in T.thread_binding({threads}, thread="threadIdx.x"):\n'
    body = textwrap.indent(textwrap.dedent(text).strip(), " " * (8 if scheduled else 4))
    return parse(f"@T.prim_func(s_tir={scheduled})\ndef kernel({parameters}):\n    {start}{body}\n", **names)


def run(function, *arrays, arch=None):
    """The last array afterwards."""
    tensors = [torch.from_numpy(a).clone() if isinstance(a, np.ndarray) else a for a in arrays]
    tc.build(function, arch)(*tensors)
    return [tensor for tensor in tensors if isinstance(tensor, torch.Tensor)][-1]
