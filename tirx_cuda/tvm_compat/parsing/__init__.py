"""Mends the meanings that TVM's parser loses before any pass can see them.

These apply to every kernel, so each leaves alone what TVM parses rightly.

operators.py   folding, chained comparisons and a loop's bounds
statements.py  assignments, loops and `return`
blocks.py      variables inside a scheduled block
inlining.py    the arguments of `T.inline` functions
objects.py     tiles, and other objects that emit code
targets.py     parsing again for another target
attempts.py    parsing again, when a later statement shows what an earlier one needs
values.py      what these share
"""

import functools
from collections.abc import Callable
from typing import Any

from tvm.script.ir_builder import IRBuilder
from tvm.script.parser.core import evaluator
from tvm.script.parser.core.dispatch import ParseVTable
from tvm.script.parser.core.evaluator import ExprEvaluator
from tvm.script.parser.core.parser import Parser, VarTable
from tvm.tirx.script.parser import parser as tirx_parser
from tvm.tirx.script.parser.entry import TIRInline

from tirx_cuda.tvm_compat.parsing import attempts, blocks, inlining, objects, operators, statements, targets
from tirx_cuda.tvm_compat.parsing.operators import as_stock_parses
from tirx_cuda.tvm_compat.script import report_keeping_type, with_pending_call

__all__ = ["as_stock_parses", "install"]


def install(on_built: Callable[[Any], None]) -> None:
    """`on_built` sees each function or module that a builder finishes."""
    operators.install()
    for owner, name, wrapper in (
        (Parser, "parse", attempts.parse_until_settled),
        (Parser, "report_error", report_keeping_type),
        (VarTable, "add", objects.add_name),
        (Parser, "parse", targets.parse_noting_target),
        (ExprEvaluator, "_eval_expr", objects.evaluate),
        (evaluator, "_eval_op", objects.operate),
        (tirx_parser, "bind_with_value", objects.bind_with),
        (ExprEvaluator, "_eval_compare", operators.compare),
        (ExprEvaluator, "_visit", with_pending_call),
        (TIRInline, "__call__", inlining.call_inline),
    ):
        setattr(owner, name, _as_method(functools.partial(wrapper, getattr(owner, name))))
    Parser.visit_body = statements.visit_body
    assign = ParseVTable["tirx", "Assign"]
    for syntax, visit, *others in (
        ("Assign", statements.visit_assign),
        ("AugAssign", statements.visit_aug_assign, assign),
        ("AnnAssign", statements.visit_ann_assign, assign),
        ("Expr", statements.visit_expression),
        ("For", statements.visit_loop),
        ("While", statements.visit_loop),
        ("Return", statements.visit_return),
    ):
        ParseVTable["tirx", syntax] = functools.partial(visit, ParseVTable["tirx", syntax], *others)
    IRBuilder.get = _as_method(functools.partial(_finish, IRBuilder.get, on_built))


def _finish(stock: Callable[..., Any], on_built: Callable[[Any], None], builder: IRBuilder) -> Any:
    built = blocks.without_own_variables(stock, builder)
    on_built(built)
    return built


def _as_method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(*args, **kwargs)
