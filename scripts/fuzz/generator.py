"""Seeded kernels over statements, loops, operators, dtypes, vector widths and intrinsics with effects.

Each means one thing in both languages: operands share a dtype, divisors are not zero, shifts are short, and
a product of floats goes through `held`, since CUDA may fuse it with a sum.
"""

import random
from collections.abc import Callable
from typing import Any

from scripts.fuzz.syntax import COLUMNS, Node, Program

INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
FLOATS = ("float16", "bfloat16", "float32", "float64")
FP8 = ("float8_e4m3fn", "float8_e5m2")
_FLOAT_LITERALS = (0.0, 0.0, -0.0, 1.0, -1.0, 3.0, 0.1, 0.3, -2.5, 1e-3, 1 / 3, 2049.0, 1.00048828126)
_LANES = (2, 2, 3, 4, 4, 5, 6, 8, 8, 12, 16, 16)


def bits_of(dtype: str) -> int:
    return 8 if dtype == "bool" or dtype in FP8 else int(dtype.lstrip("abfilnotu"))


def program(seed: int) -> Program:
    return _Generator(seed).program()


class _Generator:
    def __init__(self, seed: int) -> None:
        self.seed, self.random = seed, random.Random(seed)
        kinds = self.random.sample([*INTEGERS, *FLOATS, *FLOATS[2:] * 2, "bool", *FP8], 2)
        self.buffers = {"C": "int32", "A": kinds[0], "B": kinds[0], "D": kinds[1]}
        self.variables: dict[str, str] = {}  # that may be assigned
        self.counters: list[str] = []  # Python's own integers, used through a cast
        self.lane: tuple[str, int] | None = None  # inside a vectorised loop
        self.may_jump = False
        self.effects = self.random.choice([0, 1, 3])  # the weight of a call with an effect
        self.names = 0

    def pick(self, *options: tuple[float, Callable[[], Any]]) -> Any:
        weights, makers = zip(*options, strict=True)
        return self.random.choices(makers, weights)[0]()

    def one_of(self, *options: Any) -> Any:
        return self.random.choice(options)

    def name(self, prefix: str) -> str:
        self.names += 1
        return f"{prefix}{self.names}"

    def dtype(self) -> str:
        return self.one_of(*self.buffers.values())

    def program(self) -> Program:
        head = [
            Node('R = T.alloc_buffer((4,), "int32", scope="local")\nfor z in range(4):\n    R[z] = C[t, z]')
        ]
        results = []
        for column, buffer in enumerate(["C", "C", "A", "A", "D"], 24):
            dtype, name = self.buffers[buffer], self.name("v")
            head.append(Node(f"{name} = {{}}", (self.load(dtype, 0),)))
            results.append(Node(f"{buffer}[t, {column}] = {name}"))
            self.variables[name] = dtype
        self.variables["n"] = "int32"
        body = self.statements(2, self.random.randint(2, 4))
        results.append(Node("C[t, 31] = n ^ R[0] ^ R[1]"))
        flags = self.random.random() < 0.3, self.random.random() < 0.25
        arch = self.one_of("sm_80", "sm_90a")
        return Program(self.seed, self.buffers, (*head, *body, self.sweep(), *results), *flags, arch)

    def sweep(self) -> Node:
        """A last loop over many elements, with a form that a simplifier is tempted by, and no dead code."""
        buffer, loop = self.one_of(*self.buffers), self.one_of("range", "T.vectorized")
        dtype, lanes = self.buffers[buffer], self.one_of(4, 8)
        self.lane, self.effects = ("e", lanes), 0
        x, lane = Node(f"{buffer}[t, 8 + e]", dtype=dtype), Node('T.Cast("int32", e - 2)', dtype="int32")
        self.counters.append("e")
        tempting = [
            self.convert(self.guarded_load(), dtype),
            self.convert(Node("({} > T.uint32(9))", (self.convert(lane, "uint32"),), "bool"), dtype),
            self.convert(
                Node("({} > T.int8(0))", (self.convert(Node("{} * 100", (lane,), "int32"), "int8"),), "bool"),
                dtype,
            ),
        ]
        if dtype in INTEGERS:
            forms = ["({0} * T.{1}(4)) // T.{1}(4)", 'T.Cast("{1}", {0} + T.{1}(1) > {0})']
        elif dtype in FLOATS:
            forms = [
                "{0} - {0}",
                "{0} / T.{1}(3)",
                "{0} * T.{1}(0)",
                'T.Cast("{1}", T.float16(1.00048828126))',
            ]
        else:
            forms = ["{0}"]
        tempting += [Node(form.format("{0}", dtype), (x,), dtype) for form in forms]
        value = self.one_of(*tempting, self.expression(dtype, 1))
        statements = [
            *[Node(f"{x} = {{}}", (value,))] * 3,
            Node(f"kept = {{}}\n{x} = kept", (value,)),
            Node("C[t, {} & 7] += 1", (self.effect(),)),
        ]
        return Node(f"for e in {loop}({lanes}):", bodies=((self.one_of(*statements),),))

    # Statements

    def statements(self, depth: int, count: int) -> tuple[Node, ...]:
        outer = dict(self.variables)
        made = tuple(self.statement(depth) for _ in range(count))
        self.variables = outer
        return made

    def body(self, depth: int) -> tuple[Node, ...]:
        return self.statements(depth - 1, self.random.randint(1, 3))

    def statement(self, depth: int) -> Node:
        is_scalar = self.lane is None
        made: Node = self.pick(
            (5, self.store),
            (2 if is_scalar else 0.3, self.assign),
            (2, self.augment),
            (1, self.declare),
            (1.5 * is_scalar, self.assign_tuple),
            (0.5 * is_scalar, self.move_slice),
            (0.5 * is_scalar, self.widen_literal),
            (1.2 * is_scalar * bool(depth), self.inline),
            (2 * self.may_jump, self.jump),
            (2 * bool(depth), lambda: self.branch(depth)),
            (4 * is_scalar * bool(depth), lambda: self.loop(depth)),
            (0.7 * is_scalar * bool(depth), lambda: self.while_loop(depth)),
            (3.5 * is_scalar * bool(depth), self.vector_loop),
        )
        return made

    def target(self, dtype: str) -> Node:
        names = [name for name, kind in self.variables.items() if kind == dtype]
        if names and self.random.random() < 0.5:
            return Node(self.one_of(*names))
        element = self.load(dtype, 1)
        return Node(element.template, element.parts)

    def store(self) -> Node:
        element = self.load(self.dtype(), 1)
        return Node("{} = {}", (Node(element.template, element.parts), self.expression(element.dtype, 3)))

    def assign(self) -> Node:
        name, dtype = self.one_of(*self.variables.items())
        return Node(f"{name} = {{}}", (self.expression(dtype, 2),))

    def declare(self) -> Node:
        name, dtype = self.name("v"), self.dtype()
        made = Node(name + self.one_of("", f": T.{dtype}", ": T.let") + " = {}", (self.expression(dtype, 2),))
        self.variables[name] = dtype
        return made

    def augment(self) -> Node:
        dtype = self.one_of(*(kind for kind in self.buffers.values() if kind in (*INTEGERS, *FLOATS)))
        operator = self.one_of(*"+-*^|") if dtype in INTEGERS else self.one_of(*"+-")
        return Node(f"{{}} {operator}= {{}}", (self.target(dtype), self.expression(dtype, 2)))

    def assign_tuple(self) -> Node:
        dtype = self.dtype()
        first, second = self.target(dtype), self.target(dtype)
        if dtype == "int32" and self.random.random() < 0.5:
            return Node("{}, {} = next_pair({}, {})", (first, second, *self.operands(dtype, 2)))
        if self.random.random() < 0.5:
            return Node("{0}, {1} = {1}, {0}", (first, second))
        return Node(self.one_of("{}, {} = {}, {}", "{} = {} = {}"), (first, second, *self.operands(dtype, 2)))

    def widen_literal(self) -> Node:
        """A sum that starts from Python's own zero."""
        name, buffer = self.name("total"), self.one_of(*self.buffers)
        if self.buffers[buffer] not in ("int32", "int64", "float32", "float64"):
            return self.store()
        loop = f"for z in range(3):\n    {name} += {buffer}[t, z]"
        return Node(f"{name} = 0\n{loop}\n{buffer}[t, 23] = {name}")

    def move_slice(self) -> Node:
        lanes = self.one_of(2, 4, 8)
        to, start = self.offset(lanes), self.offset(lanes)
        order = [self.random.randrange(lanes) for _ in range(lanes)]
        source = f"{self.one_of('A', 'B')}[t, T.Ramp({start}, 1, {lanes})]"
        return Node(
            f"B[t, T.Ramp({to}, 1, {lanes})] = " + self.one_of(source, f"T.Shuffle([{source}], {order})")
        )

    def inline(self) -> Node:
        name, dtypes = self.name("f"), [self.dtype(), self.dtype()]
        arguments = [self.expression(dtype, 1) for dtype in dtypes]
        outer = self.variables, self.may_jump
        self.variables, self.may_jump = dict(zip((f"{name}_a", f"{name}_b"), dtypes, strict=True)), False
        # It assigns only to memory: a parameter that it assigned to would be the caller's variable.
        body = tuple(self.store() for _ in range(self.random.randint(1, 3)))
        self.variables, self.may_jump = outer
        definition = Node(f"@T.inline\ndef {name}({name}_a, {name}_b):", bodies=(body,))
        call = self.one_of(f"{name}({{1}}, {{2}})", f"{name}({name}_b={{2}}, {name}_a={{1}})")
        return Node("{0}\n" + call, (definition, *arguments))

    def jump(self) -> Node:
        return Node("if {}:\n    " + self.one_of("break", "continue"), (self.expression("bool", 2),))

    def branch(self, depth: int) -> Node:
        condition = self.expression("bool", 3)
        return Node("if {}:", (condition,), bodies=tuple(self.body(depth) for _ in range(self.one_of(1, 2))))

    def bound(self, is_constant: bool) -> Node:
        if is_constant or self.random.random() < 0.4:
            return Node(str(self.random.randint(-3, 7)))
        names = [name for name, kind in self.variables.items() if kind == "int32"]
        value = Node(self.one_of(*names)) if self.random.random() < 0.5 else self.expression("int32", 1)
        return Node("({} & 7) - 2", (value,))

    def loop(self, depth: int) -> Node:
        kind, counter = self.one_of("range", "range", "T.serial", "T.unroll", "T.vectorized"), self.name("i")
        is_constant = kind in ("T.unroll", "T.vectorized") and self.random.random() < 0.8
        bounds = [self.bound(is_constant) for _ in range(self.one_of(1, 2, 2))]
        changes: tuple[Node, ...] = ()
        if not is_constant and self.random.random() < 0.3:  # the body changes what the bound read
            bounds[-1], changes = Node("(C[t, 29] & 3) + 3"), (Node("C[t, 29] ^= 3"),)
        elif not is_constant and self.effects and self.random.random() < 0.3:
            bounds = [Node("{} & 3", (self.effect(),))] * 2
        if len(bounds) == 2 and self.random.random() < 0.7:
            step = Node(str(self.one_of(-3, -2, -1, -1, 2, 3)))
            if not is_constant and self.random.random() < 0.3:
                step = Node("(({} & 3) * 2 - 3)", (self.expression("int32", 1),))
            bounds.append(step if kind == "range" else Node("step={}", (step,)))
        outer, self.may_jump = self.may_jump, self.random.random() < 0.5
        self.counters.append(counter)
        body = (Node(f'C[t, 30] = C[t, 30] * 3 + T.Cast("int32", {counter})'),) * self.one_of(
            0, 1
        ) + self.body(depth)
        body = changes + body
        self.counters.pop()
        self.may_jump = outer
        return Node(
            f"for {counter} in {kind}({', '.join(['{}'] * len(bounds))}):", tuple(bounds), bodies=(body,)
        )

    def while_loop(self, depth: int) -> Node:
        trips, outer, self.may_jump = self.name("w"), self.may_jump, True
        condition, body = self.expression("bool", 2), self.body(depth)
        self.may_jump = outer
        return Node(
            f"{trips} = 0\nwhile {trips} < 3 and {{}}:\n    {trips} += 1", (condition,), bodies=(body,)
        )

    def vector_loop(self) -> Node:
        lane, lanes, outer = self.name("j"), self.one_of(*_LANES), (self.may_jump, self.effects)
        self.lane, self.may_jump, self.effects = (
            (lane, lanes),
            False,
            self.effects * (self.random.random() < 0.1),
        )
        self.counters.append(lane)
        if self.random.random() < 0.6:  # nothing that it reads is written, so it does stay a vector
            buffers, buffer = self.buffers, self.one_of(*self.buffers)
            self.buffers = {name: dtype for name, dtype in buffers.items() if name != buffer}
            value, self.buffers = self.expression(buffers[buffer], 3), buffers
            body: tuple[Node, ...] = (Node(f"{buffer}[t, {self.offset(lanes)} + {lane}] = {{}}", (value,)),)
        else:
            body = self.statements(1, self.one_of(1, 2, 3))
        self.counters.pop()
        self.lane, (self.may_jump, self.effects) = None, outer
        return Node(f"for {lane} in T.vectorized({lanes}):", bodies=(body,))

    def offset(self, lanes: int) -> str:
        start = self.one_of(0, 0, 0, 16, lanes % 16, self.random.randint(0, COLUMNS - lanes))
        return str(start) if self.random.random() < 0.85 else "(n & 7)"

    # Expressions

    def operands(self, dtype: str, depth: int) -> tuple[Node, Node]:
        first = self.expression(dtype, depth - 1)
        return first, first if self.random.random() < 0.15 else self.expression(dtype, depth - 1)

    def index(self, depth: int) -> Node:
        if self.lane and self.random.random() < 0.8:
            lane, lanes = self.lane
            return Node(self.one_of(*[f"{self.offset(lanes)} + {lane}"] * 6, f"31 - {lane}", f"{lane} * 2"))
        if depth > 0 and self.random.random() < 0.4:
            return Node(f"{{}} & {self.one_of(3, 31)}", (self.expression("int32", depth),))
        return Node(str(self.one_of(0, 1, 2, self.random.randrange(COLUMNS))))

    def load(self, dtype: str, depth: int) -> Node:
        names = [name for name, kind in self.buffers.items() if kind == dtype]
        if not names:
            return self.convert(self.load(self.dtype(), depth), dtype)
        if dtype == "int32" and self.random.random() < 0.15:
            return Node(f"R[{self.one_of(0, 1)}]", dtype=dtype)
        return Node(f"{self.one_of(*names)}[t, {{}}]", (self.index(depth),), dtype)

    def literal(self, dtype: str) -> Node:
        bits = bits_of(dtype)
        if dtype == "bool":
            value: Any = self.one_of(True, False)
        elif dtype in INTEGERS:
            low = 0 if dtype[0] == "u" else -(2 ** (bits - 1))
            high = low + 2**bits - 1
            value = self.one_of(0, 1, 2, 3, 100, max(low, -1), low, high, self.random.randint(low, high))
        elif dtype in FP8:
            value = self.one_of(0.0, 1.0, -2.5, 0.3)
        else:
            tiny = (1e-20, 1.2345678901234567e-5) if dtype != "float16" else ()
            value = self.one_of(*_FLOAT_LITERALS, *tiny, '"inf"')
        return Node(f"T.{dtype}({value})", dtype=dtype)

    def leaf(self, dtype: str, depth: int) -> Node:
        names = [name for name, kind in self.variables.items() if kind == dtype]
        if dtype in ("float32", "float64") and self.random.random() < 0.15:
            return self.convert(self.literal(self.one_of(*FLOATS[: FLOATS.index(dtype)])), dtype)
        counter = Node(f'T.Cast("int32", {self.one_of("t", *self.counters * 3)})', dtype="int32")
        made: Node = self.pick(
            (4, lambda: self.load(dtype, depth)),
            (3 * bool(names), lambda: Node(self.one_of(*names), dtype=dtype)),
            (2.5, lambda: self.literal(dtype)),
            (0.7, lambda: self.convert(counter, dtype)),
            (self.effects, lambda: self.convert(self.effect(), dtype)),
        )
        return made

    def effect(self) -> Node:
        cell = f"C.ptr_to([t, {self.one_of(0, 1, 2)}])"
        calls = [f"bump({cell})"] * 4 + ["bump(R.ptr_to([0]))", f"T.cuda.atomic_add({cell}, 3)"]
        return Node(self.one_of(*calls, f"bump_both({cell})[{self.one_of(0, 1)}]"), dtype="int32")

    def convert(self, value: Node, dtype: str) -> Node:
        """By steps that round once, and stay in range where C++ needs that."""
        source = value.dtype
        if source == dtype:
            return value
        if dtype == "bool":
            value = self.convert(value, "float32") if source in FP8 else value
            return Node("({} > {})", (value, self.literal(value.dtype)), dtype)
        if source in (*FLOATS, *FP8) and dtype in INTEGERS:
            return Node(f'T.Cast("{dtype}", small({{}}))', (self.convert(value, "float32"),), dtype)
        if (dtype in FP8 and source not in FLOATS[:3]) or (dtype == "bfloat16" and bits_of(source) > 16):
            value = self.convert(value, "float32")
        if dtype in ("float16", *FP8):  # `T.cast` refuses a literal that is out of range
            return Node(f'T.Cast("{dtype}", {{}})', (value,), dtype)
        return Node(self.one_of(f'T.Cast("{dtype}", {{}})', f'T.cast({{}}, "{dtype}")'), (value,), dtype)

    def expression(self, dtype: str, depth: int) -> Node:
        if depth <= 0 or self.random.random() < 0.15:
            return self.leaf(dtype, depth - 1)
        own = self.boolean if dtype == "bool" else self.integer if dtype in INTEGERS else self.floating
        other = self.one_of(self.dtype(), self.dtype(), *INTEGERS[:2], "float32", self.one_of(*INTEGERS))
        made: Node = self.pick(
            (7 * (dtype not in FP8), lambda: own(dtype, depth)),
            (1.5, lambda: self.convert(self.expression(other, depth - 1), dtype)),
            (1.2, lambda: self.choice(dtype, depth)),
        )
        return made

    def choice(self, dtype: str, depth: int) -> Node:
        condition, outer = self.expression("bool", depth - 1), self.effects
        if self.random.random() < 0.6:
            return Node("({1} if {0} else {2})", (condition, *self.operands(dtype, depth)), dtype)
        self.effects = 0  # Python evaluates all of a call's arguments
        made = Node(
            self.one_of("T.Select", "T.if_then_else") + "({}, {}, {})",
            (condition, *self.operands(dtype, depth)),
            dtype,
        )
        self.effects = outer
        return made

    def integer(self, dtype: str, depth: int) -> Node:
        def typed(value: int) -> str:
            return f"T.{dtype}({value})"

        divisor = f"(({{}} & {typed(7)}) + {typed(1)})"
        templates = [*(f"({{}} {o} {{}})" for o in "+++---**&|^"), "T.min({}, {})", "T.max({}, {})", "(~{})"]
        templates += [f"({{}} {o} ({{}} & {typed(bits_of(dtype) - 1)}))" for o in ("<<", ">>")]
        templates += [f"({{}} {o} {typed(self.one_of(1, 2, 3, 4, 7))})" for o in ("<<", ">>", "//", "%", "*")]
        templates += [f"({{}} // {divisor})", f"({{}} % {divisor})", f"({{}} * {typed(0)})"]
        templates += [f"(({{}} * {typed(4)}) // {typed(4)})"]
        if dtype[0] == "i":
            negative = f"({typed(-1)} - {divisor})"
            templates += ["(-{})", "T.abs({})", f"({{}} // {negative})", f"({{}} % {negative})"]
        template = self.one_of(*templates)
        return Node(template, self.operands(dtype, depth)[: template.count("{}")], dtype)

    def floating(self, dtype: str, depth: int) -> Node:
        templates = ["({} + {})", "({} - {})"] * 2 + ["held({} * {})", "held({} / {})", "(-{})", "T.abs({})"]
        templates += [f"({{}} * T.{dtype}(0))", f"({{}} + T.{dtype}(0))", f"held({{}} / T.{dtype}(3))"]
        templates += [f"(T.{dtype}(0) - {{}})", "T.floor({})", "T.max({}, {})"]
        template = self.one_of(*templates)
        return Node(template, self.operands(dtype, depth)[: template.count("{}")], dtype)

    def boolean(self, dtype: str, depth: int) -> Node:
        kind = self.one_of(*(kind for kind in self.buffers.values() if kind not in (*FP8, "bool")), "int32")
        operator = self.one_of("<", "<=", "==", "!=", ">", ">=")
        made: Node = self.pick(
            (5, lambda: Node(f"({{}} {operator} {{}})", self.operands(kind, depth), dtype)),
            (
                0.7,
                lambda: Node(
                    f"({{}} {operator} {{}} < {{}})", (*self.operands(kind, depth), self.leaf(kind, 0)), dtype
                ),
            ),
            (3, lambda: Node(f"({{}} {self.one_of('and', 'or')} {{}})", self.operands(dtype, depth), dtype)),
            (0.5, lambda: Node(f"({{}} {self.one_of(*'&|^')} {{}})", self.operands(dtype, depth), dtype)),
            (1, lambda: Node("T.bool(not {})", (self.expression(dtype, depth - 1),), dtype)),
            (0.7 * ("C" in self.buffers), self.guarded_load),
        )
        return made

    def guarded_load(self) -> Node:
        """The load is far outside its buffer unless the test to its left holds."""
        at = f"(C[t, {self.one_of(0, 5, *self.counters[-1:] * bool(self.lane))}] & 1) * 100000"
        column = self.lane[0] if self.lane else 0
        test = self.one_of(f'T.reinterpret("uint32", C[t, {at}]) > T.uint32(9)', f"C[t + {at}, {column}] > 0")
        return Node(self.one_of(f"({at} == 0 and {test})", f"({at} > 0 or {test})"), dtype="bool")
