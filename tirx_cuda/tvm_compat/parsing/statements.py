"""Assignments mean what they do in Python.

TVM's parser stores only to one variable that it declared itself. Any other assignment declares a new name,
which ends with its block: `a, b = b, a` or `n = 8` under an `if` changes nothing. It also evaluates the
index of `A[f(p)] += 1` twice, cuts values down to the type of a first `0`, and skips a loop's `else`.
"""

import ast
import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tvm import ir, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder.ir import meta_var
from tvm.script.parser.core import doc
from tvm.script.parser.core.parser import Parser
from tvm.tirx.script import builder as T
from tvm.tirx.script.parser.parser import _prim_var_declaration_names, bind_assign_value

from tirx_cuda.errors import OperandError
from tirx_cuda.tvm_compat.nodes import dtype_of, identity, side_effects_in
from tirx_cuda.tvm_compat.parsing.attempts import attempt_of
from tirx_cuda.tvm_compat.parsing.objects import KernelObject, KernelValue, detached, first_of, named
from tirx_cuda.tvm_compat.parsing.values import expressions_in, map_expressions, may_change, snapshot
from tirx_cuda.tvm_compat.pieces import parse_type, type_of

Visit = Callable[[Parser, Any], None]


@dataclass(frozen=True)
class _Open:
    """A statement that is being parsed."""

    place: Any
    body: list[Any]
    index: int
    scope: Any  # the frame of the parser's table of names


def visit_body(parser: Parser, body: list[Any]) -> None:
    attempt = attempt_of(parser)
    for index, statement in enumerate(body):
        place = attempt.place(parser, statement)
        for name in attempt.notes.get((place, "variables"), ()):
            _declare(parser, name, _lookup(parser, name), place)
        attempt.open_statements.append(_Open(place, body, index, parser.var_table.frames[-1]))
        try:
            parser.visit(statement)
        finally:
            attempt.open_statements.pop()


def visit_assign(stock: Visit, parser: Parser, node: Any) -> None:
    target = node.targets[0]
    if _prim_var_declaration_names(target, node.value) or _is_slice(node.value):  # syntax that TVM reads
        return stock(parser, node)
    if len(node.targets) == 1 and (place := _place_in_object(parser, target)) is not None:
        return _store(place, parser.eval_expr(node.value))
    is_tuple = isinstance(target, doc.Tuple | doc.List)
    if len(node.targets) > 1 or (is_tuple and not all(_is_new(parser, leaf) for leaf in _leaves(target))):
        return _assign_each(stock, parser, node)
    if isinstance(target, doc.Name):
        return _assign_name(stock, parser, target, parser.eval_expr(node.value))
    if is_tuple:
        return parser.eval_assign(target, parser.eval_expr(node.value), _bind_new)  # type: ignore[no-any-return]
    return stock(parser, node)


def visit_aug_assign(stock: Visit, assign: Visit, parser: Parser, node: Any) -> None:
    target, at = node.target, _position(node)

    def name(text: str) -> Any:
        return doc.Name(text, doc.Load(), *_position(target))

    if isinstance(target, doc.Name):
        value = parser.eval_expr(doc.BinOp(name(target.id), node.op, node.value, *at))
        return _assign_name(assign, parser, target, value)
    if (place := _place_in_object(parser, target)) is not None:
        total = doc.BinOp(name("place_"), node.op, node.value, *at)
        return _store(place, parser.eval_expr(total, {"place_": place}))
    if not isinstance(target, doc.Subscript) or not any(isinstance(n, ast.Call) for n in _walk(node)):
        return stock(parser, node)
    indices = parser.eval_expr(
        doc.Subscript(name("index_"), target.slice, doc.Load(), *at), {"index_": _Index()}
    )
    value = parser.eval_expr(node.value)
    exprs, effects = expressions_in(indices), side_effects_in(expressions_in(value))
    if side_effects_in(exprs) or (effects and may_change(exprs, effects)):
        indices = map_expressions(indices, snapshot)
    old = doc.Subscript(target.value, name("index_"), doc.Load(), *at)
    total = parser.eval_expr(
        doc.BinOp(old, node.op, name("value_"), *at), {"index_": indices, "value_": value}
    )
    T.buffer_store(parser.eval_expr(target.value), total, indices)
    return None


def visit_ann_assign(stock: Visit, assign: Visit, parser: Parser, node: Any) -> None:
    """An annotation declares a variable, unless there is one already whose new value is read later."""
    variable: Any = _lookup(parser, node.target.id) if _scope_of(parser, node.target) else None
    if (
        node.value is None
        or not _is_variable(variable)
        or getattr(node.annotation, "attr", "") != dtype_of(variable)
    ):
        return stock(parser, node)
    is_outer = _scope_of(parser, node.target) is not parser.var_table.frames[-1]
    if is_outer and not _is_read_later(parser, node.target):
        return stock(parser, node)
    return _assign_name(assign, parser, node.target, parser.eval_expr(node.value))


def visit_expression(stock: Visit, parser: Parser, node: Any) -> None:
    """TVM refuses a statement whose value is an object that it does not know."""
    if first_of(KernelObject, value := parser.eval_expr(node.value)) is None:
        stock(parser, doc.Expr(_evaluated(value, node), *_position(node)))


def visit_return(stock: Visit, parser: Parser, node: Any) -> None:
    outermost = attempt_of(parser).open_statements[0].scope
    if not any(outermost is scope for scope in parser.var_table.frames):  # an inlined body has its own table
        parser.report_error(
            node, "a T.inline function cannot return; store its result, or use a plain function"
        )
    if node.value is None:
        T.evaluate(T.thread_return())
    else:
        stock(parser, node)


def _breaks(statements: list[Any]) -> bool:
    """Whether one of these leaves the loop around them."""
    blocks = [s for s in statements if isinstance(s, doc.If | doc.With)]
    inner = [part for block in blocks for part in (block.body, getattr(block, "orelse", []))]
    return any(isinstance(s, doc.Break) for s in statements) or any(map(_breaks, inner))


def visit_loop(stock: Visit, parser: Parser, node: Any) -> None:
    if node.orelse:
        parser.report_error(node.orelse[0], "a loop cannot have an `else`; set a flag before `break`")
    if isinstance(node, doc.For) and len(_leaves(node.target)) > 1 and _breaks(node.body):
        parser.report_error(
            node.iter, "`break` would leave only a grid's innermost loop; nest the loops instead"
        )
    # Python's loop assigns to a variable of that name, which then tells where the loop stopped.
    for name in _leaves(node.target) if isinstance(node, doc.For) else ():
        variable: Any = _lookup(parser, name.id) if _scope_of(parser, name) else None
        if _is_variable(variable) and _is_read_later(parser, name, after_loop=True):
            at = _position(name)
            place = doc.Subscript(_evaluated(variable.source, name), _evaluated(0, name), doc.Store(), *at)
            node = copy.copy(node)
            node.body = [doc.Assign([place], doc.Name(name.id, doc.Load(), *at), *at), *node.body]
    stock(parser, node)


def _place_in_object(parser: Parser, target: Any) -> Any:
    """The `KernelValue` that an item or an attribute holds, or an element of a `KernelObject`; else None."""
    root = target
    while isinstance(root, doc.Subscript | doc.Attribute):
        root = root.value
    if root is target or not isinstance(root, doc.Name) or isinstance(_lookup(parser, root.id), ir.Expr):
        return None
    if any(isinstance(node, ast.Call) for node in _walk(target.value)):
        return None
    owner, loaded = parser.eval_expr(target.value), copy.copy(target)
    loaded.ctx = doc.Load()
    if isinstance(target, doc.Attribute):
        return first_of(KernelValue, getattr(owner, target.attr, None))
    return None if first_of(KernelObject, owner) is None else parser.eval_expr(loaded)


def _store(place: Any, value: Any) -> None:
    if isinstance(place, KernelValue):
        place.assign(value)
    elif isinstance(place, ir.TensorLoad):
        T.buffer_store(place.source, value, list(place.indices))
    else:
        raise OperandError(f"cannot assign to {place}")


class _Index:
    def __getitem__(self, index: Any) -> Any:
        return index


def _evaluated(value: Any, near: Any) -> Any:
    """Syntax for a value that is known already. It can stand only as a whole expression."""
    return doc.Constant(value, None, *_position(near))


def _position(node: Any) -> tuple[int, int, int, int]:
    return node.lineno, node.col_offset, node.end_lineno, node.end_col_offset


def _walk(node: Any) -> Iterator[ast.AST]:
    return ast.walk(doc.from_doc(node))


def _leaves(target: Any) -> list[Any]:
    is_nested = isinstance(target, doc.Tuple | doc.List)
    return [leaf for part in target.elts for leaf in _leaves(part)] if is_nested else [target]


def _is_slice(value: Any) -> bool:
    return isinstance(value, doc.Subscript) and any(isinstance(n, doc.Slice) for n in _leaves(value.slice))


def _is_new(parser: Parser, target: Any) -> bool:
    """Whether assigning to `target` can only declare a name."""
    target = target.value if isinstance(target, doc.Starred) else target
    if not isinstance(target, doc.Name):
        return False
    return not _scope_of(parser, target) and not _is_variable(_lookup(parser, target.id))


def _lookup(parser: Parser, name: str) -> Any:
    values = parser.var_table.name2value.get(name)
    return values[-1] if values else None


def _scope_of(parser: Parser, target: Any) -> Any:
    """The scope in which the kernel itself bound a name. The outermost holds what Python's scopes do."""
    scopes = reversed(parser.var_table.frames[1:])
    return next((scope for scope in scopes if getattr(target, "id", None) in scope.vars), None)


def _is_variable(value: Any) -> bool:
    shape: Any = value.source.ty.shape if isinstance(value, ir.TensorLoad) else ()
    return len(shape) == 1 and isinstance(shape[0], tirx.IntImm) and shape[0].value == 1


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | float) or (ir.is_prim_expr(value) and not isinstance(value, ir.StringImm))


def _assign_each(stock: Visit, parser: Parser, node: Any) -> None:
    """Python evaluates the whole right side before it assigns to any target."""
    value = parser.eval_expr(node.value)
    pairs = [pair for target in node.targets for pair in _unpack(parser, target, value)]
    pairs = [(target, detached(part)) for target, part in pairs]
    copies: dict[int, Any] = {}
    for _, part in pairs:
        if _is_scalar(part) and expressions_in(part) and identity(part) not in copies:
            copies[identity(part)] = snapshot(part, "assigned")
    for target, part in pairs:
        part = copies.get(identity(part), part) if ir.is_prim_expr(part) else part
        if isinstance(target, doc.Name):
            _assign_name(stock, parser, target, part, is_copy=any(part is held for held in copies.values()))
        elif (place := _place_in_object(parser, target)) is not None:
            _store(place, part)
        else:
            stock(parser, doc.Assign([target], _evaluated(part, node), *_position(node)))


def _unpack(parser: Parser, target: Any, value: Any) -> list[tuple[Any, Any]]:
    if not isinstance(target, doc.Tuple | doc.List):
        return [(target, value)]
    names, values = list(target.elts), list(value.value if isinstance(value, meta_var) else value)
    if isinstance(value, meta_var):
        values = list(map(meta_var, values))
    for i, name in enumerate(names):
        if isinstance(name, doc.Starred) and len(values) >= len(names) - 1:
            end = len(values) - (len(names) - 1 - i)
            names[i], values[i:end] = name.value, [values[i:end]]
    if len(names) != len(values):
        parser.report_error(target, f"cannot unpack {len(values)} values into {len(names)} names")
    return [pair for name, part in zip(names, values, strict=True) for pair in _unpack(parser, name, part)]


def _assign_name(stock: Visit, parser: Parser, target: Any, value: Any, is_copy: bool = False) -> None:
    attempt, name, innermost = attempt_of(parser), target.id, parser.var_table.frames[-1]
    old, scope = _lookup(parser, name), _scope_of(parser, target)
    if isinstance(old, KernelValue) and old.is_like(value):
        return old.assign(value)
    if first_of(KernelObject, [old, value]) is not None:
        if scope not in (None, innermost) and _is_read_later(parser, target):
            reason = f"{name} is {old!r}, so a loop or a branch cannot make it {value!r}; use a new name"
            raise OperandError(reason)
        parser.var_table.add(name, _bind_new(parser, target, name, value), allow_shadowing=True)
        return None
    is_fresh = isinstance(value, tirx.Var) and not parser.var_table.exist(value)  # such as a thread's index
    is_number = _is_scalar(value) and (is_copy or not is_fresh)
    if is_number and _is_variable(old):
        if _notes_wider_type(parser, target, old, value):
            return None  # this attempt is discarded
    elif is_number and scope and _is_scalar(old):
        if scope is innermost:
            return _declare(parser, name, value, attempt.place(parser, target))
        if _is_read_later(parser, target):
            key = _statement_in(parser, scope).place, "variables"
            attempt.notes[key] = sorted({*attempt.notes.get(key, ()), name})
    elif is_number and not scope and not isinstance(old, ir.Expr | T.scalar_wrapper):
        return _declare(parser, name, value, attempt.place(parser, target))
    elif (
        scope not in (None, innermost)
        and _is_other_memory(parser, old, value)
        and _is_read_later(parser, target)
    ):
        reason = (
            f"{name} names memory, so it cannot change in a loop or a branch; let an index choose instead"
        )
        parser.report_error(target, reason)
    place = doc.Name(name, doc.Store(), *_position(target))
    return stock(parser, doc.Assign([place], _evaluated(value, target), *_position(target)))


def _bind_new(parser: Parser, target: Any, name: str, value: Any) -> Any:
    if first_of(KernelObject, value) is not None:
        return named(name, value)
    if isinstance(value, int | float):
        return _new_variable(parser, name, value, attempt_of(parser).place(parser, target))
    return bind_assign_value(parser, target, name, value)


def _is_other_memory(parser: Parser, old: Any, value: Any) -> bool:
    if tirx.is_buffer_var(old):
        return tirx.is_buffer_var(value) and parser.var_table.exist(value) and not value.same_as(old)
    return all(isinstance(getattr(side, "ty", None), ir.PointerType) for side in (old, value))


def _declare(parser: Parser, name: str, value: Any, place: Any) -> None:
    parser.var_table.add(name, _new_variable(parser, name, value, place), allow_shadowing=True)


def _new_variable(parser: Parser, name: str, value: Any, place: Any) -> Any:
    """A Python number has no type, so its variable takes that of the widest value that it is given later."""
    attempt, key = attempt_of(parser), (place, name, "dtype")
    is_literal = isinstance(value, int | float)
    if is_literal and value < 0 and attempt.notes.get(key) == "uint32":
        attempt.notes[key] = "int64"
    dtype = attempt.notes.get(key) or dtype_of(tirx.const(value) if is_literal else value)
    variable = T.local_scalar(dtype).scalar
    IRBuilder.name(name, variable.source)
    T.buffer_store(variable.source, tirx.const(value, dtype) if is_literal else value, [0])
    attempt.inferred[identity(variable.source)] = variable, key if is_literal else None
    return variable


def _notes_wider_type(parser: Parser, target: Any, variable: Any, value: Any) -> bool:
    attempt = attempt_of(parser)
    if identity(variable.source) not in attempt.inferred:  # its type was declared
        return False
    _, key = attempt.inferred[identity(variable.source)]
    old = parse_type(attempt.notes.get(key) or dtype_of(variable))
    new = type_of(value if isinstance(value, ir.Expr) else tirx.const(value))
    if key is None:
        if new.kind == "float" != old.kind:
            reason = f"{target.id} holds {old.element}, so this would lose its fraction; use a new name"
            parser.report_error(target, reason)
        return False
    ranks = {"bool": 0, "int": 1, "uint": 1, "float": 2}
    is_signed = isinstance(value, ir.Expr) and new.kind == "int"
    if is_signed and dtype_of(variable) == "uint32":
        attempt.notes[key] = "int64"  # which holds both
    elif new.lanes == 1 and (ranks[new.kind], new.bits, new.kind == "uint") > (
        ranks[old.kind],
        old.bits,
        old.kind == "uint",
    ):
        attempt.notes[key] = new.element
    return bool(attempt.notes.get(key, dtype_of(variable)) != dtype_of(variable))


def _statement_in(parser: Parser, scope: Any) -> _Open:
    """The open statement before which a name of `scope` can become a variable, one for each thread."""
    opened: list[_Open] = attempt_of(parser).open_statements
    index = max(i for i, statement in enumerate(opened) if statement.scope is scope)
    for i, statement in enumerate(opened[index:-1], index):
        loop = getattr(statement.body[statement.index], "iter", None)
        if getattr(getattr(loop, "func", None), "attr", None) == "thread_binding":
            index = i + 1
    return opened[index]


def _is_read_later(parser: Parser, target: Any, after_loop: bool = False) -> bool:
    """Whether Python would read what is assigned to `target` here, after the current block or loop ends."""
    opened = attempt_of(parser).open_statements
    scope = _scope_of(parser, target)
    opened = opened[next(i for i, statement in enumerate(opened) if statement.scope is scope) :]
    for depth, statement in reversed(list(enumerate(opened))):
        node = statement.body[statement.index]
        is_outside = after_loop or statement.scope is not opened[-1].scope
        paths = [statement.body[statement.index + 1 :]]
        if isinstance(node, doc.For | doc.While) and depth < len(opened) - 1:  # its next trip
            header = [node.test] if isinstance(node, doc.While) else []
            is_rebound = isinstance(node, doc.For) and target.id in [n.id for n in _leaves(node.target)]
            paths.insert(0, [] if is_rebound else [*header, *node.body])
        uses = [_first_use(target.id, path) for path in paths]
        if is_outside and "read" in uses:
            return True
    return False


def _first_use(name: str, statements: list[Any]) -> str | None:
    """Whether these may "read" a name before they surely "write" it; None if they do neither."""
    for statement in statements:
        if isinstance(statement, doc.For) and name in [leaf.id for leaf in _leaves(statement.target)]:
            return _first_use(name, [statement.iter]) or "write"
        if isinstance(statement, doc.For | doc.While | doc.If):
            header = statement.iter if isinstance(statement, doc.For) else statement.test
            if "read" in [_first_use(name, part) for part in ([header], statement.body, statement.orelse)]:
                return "read"
            continue
        found = [n for n in _walk(statement) if isinstance(n, ast.Name) and n.id == name]
        if found:
            is_read = isinstance(statement, doc.AugAssign) or any(isinstance(n.ctx, ast.Load) for n in found)
            return "read" if is_read else "write"
    return None
