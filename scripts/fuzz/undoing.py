"""Switches off one mend of the compiler at a time, to show that the generated kernels would notice."""

import os
import tempfile
from typing import Any
from unittest import mock

from scripts.fuzz import judge
from scripts.fuzz.syntax import Program
from tirx_cuda.compiler import prepare
from tirx_cuda.compiler.semantics import arithmetic, effects, lanes, loops, printing, vector_loops
from tirx_cuda.tvm_compat.parsing import inlining, operators, statements


def _never(*_: Any, **__: Any) -> bool:
    return False


def _nothing(*_: Any) -> None:
    return None


def _first(value: Any, *_: Any) -> Any:
    return value


def _visible_floats(
    kind: Any, operands: list[Any], dtype: Any, span: Any = None, hide: Any = arithmetic.opaque
) -> Any:
    is_float = "float" in str(dtype) + str(operands[0].ty) and len(operands) == 2
    return kind(*operands) if is_float else hide(kind, operands, dtype, span)


MENDS: dict[str, tuple[Any, str, Any]] = {
    "steps": (loops._Normaliser, "suits_tvm", lambda *_: True),
    "bounds read once": (loops, "with_named_bounds", _first),
    "jumps": (loops, "_has_own_jump", _never),
    "tuple assignment": (statements, "_is_new", lambda *_: True),
    "assignment to a name": (statements, "_is_read_later", _never),
    "a literal's variable": (statements, "_notes_wider_type", _never),
    "guards": (printing, "_guard", _first),
    "guards in vectors": (lanes._Splitter, "guarded", lanes._Splitter.lanes),
    "effects once": (prepare, "sequence_effects", _first),
    "left to right": (effects._Sequencer, "may_change", _never),
    "effects in folded operators": (operators, "side_effects_in", lambda _: []),
    "effects in bounds": (operators, "snapshot", _first),
    "effects in augmented assignments": (statements, "side_effects_in", lambda _: []),
    "effects in inline arguments": (inlining, "side_effects_in", lambda _: []),
    "loads in inline arguments": (inlining, "_is_used_after_a_write", _never),
    "narrow integers": (arithmetic, "_in_a_word", lambda kind, operands, _: kind(*operands)),
    "signed overflow": (arithmetic._Concealer, "may_overflow", _never),
    "casts": (arithmetic, "_conceal_cast", _first),
    "float identities": (arithmetic, "opaque", _visible_floats),
    "float zeros": (operators, "_with_float_zero", _nothing),
    "literals rounded": (arithmetic, "rounded", _first),
    "literals rounded before folding": (operators, "rounded", _first),
    "literals that wrap": (operators, "_wrapping", _nothing),
    "literals printed": (printing, "_literal", _first),
    "dependent trips": (vector_loops, "_trips_are_independent", lambda *_: True),
    "lanes": (lanes._Splitter, "statement", lambda _, statement: statement),
}


def is_noticed(name: str, program: Program) -> bool:
    """Whether the program is right with a mend, and wrong without it."""
    with (
        tempfile.TemporaryDirectory() as folder,  # the cache's keys would not see the change
        mock.patch.dict(os.environ, TIRX_CUDA_CACHE_DIR=folder),
        mock.patch.object(*MENDS[name]),
    ):
        failure = judge.verdict(program)
    return failure not in (None, judge.UNSPECIFIED) and judge.verdict(program) is None
