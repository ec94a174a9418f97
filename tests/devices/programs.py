"""Random programs that run on torch and on lazy tensors at once.

Most values are small whole numbers, which every dtype and every order of summing gives exactly. So a
comparison or a sort cannot differ by a rounding. Other values pass only through smooth ops.
"""

import random

import torch

import tirx_cuda as tc
from tests.devices.support import assert_same, call, cat

DTYPES = [
    torch.float32, torch.float32, torch.bfloat16, torch.float16, torch.float64,
    torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool,
]  # fmt: skip
SIZES = [1, 2, 3, 4, 5, 8, 8, 16, 24, 33, 64]


class Program:
    def __init__(self, seed, device):
        self.random, self.device, self.log = random.Random(seed), device, []
        self.generator = torch.Generator().manual_seed(seed)
        self.exact, self.rough, self.memories = [], [], []

    def tensor(self, shape, dtype=None, low=-3, high=4):
        """As torch's and as ours, each with its own memory, which may be strided or misaligned."""
        dtype, extra = dtype or self.random.choice(DTYPES), self.random.choice([0, 0, 0, 1])
        low = 0 if dtype in (torch.uint8, torch.bool) else low
        whole = torch.randint(low, high, [size + extra for size in shape], generator=self.generator).to(dtype)
        theirs, ours = (x[tuple(slice(extra, None) for _ in shape)] for x in (whole, whole.clone()))
        if self.device != "cuda":
            self.memories.append((theirs, ours))
        return theirs, tc.Tensor(ours, self.device)

    def like(self, x):
        """Something that broadcasts with `x`."""
        fits = [pair for pair in self.exact if _broadcasts(pair[0].shape, x.shape)]
        if fits and self.random.random() < 0.7:
            return self.random.choice(fits)
        shape = [self.random.choice([size, size, 1]) for size in x.shape]
        return self.tensor(shape[self.random.randint(0, len(shape)) * (self.random.random() < 0.3) :])

    def step(self):
        pool = self.rough if self.rough and self.random.random() < 0.2 else self.exact
        pair = self.random.choice(pool[-3:] if self.random.random() < 0.7 else pool)
        families = [self.view, self.smooth]
        if pool is self.exact:
            families += [self.view, self.arithmetic, self.arithmetic, self.reduce, self.move, self.write]
        family = self.random.choice(families)
        x = pair[0]
        function, *others = family(x, self.random.randrange(max(x.ndim, 1)))
        try:
            expected = function(x, *(other[0] for other in others))
        except (RuntimeError, IndexError, TypeError, ValueError):
            return
        is_exact = pool is self.exact and family != self.smooth
        if not 0 < expected.numel() <= 30_000 or not expected.double().abs().max() <= 100:
            assert family != self.write
            return
        self.log.append(f"{function.__code__.co_firstlineno} on {x.dtype}{list(x.shape)}")
        got = function(pair[1], *(other[1] for other in others))
        if family not in (self.view, self.write):  # torch's strides follow the operands'
            expected, got = expected.clone(memory_format=torch.contiguous_format), got.clone()
        (self.exact if is_exact else self.rough).append((expected, got))
        if self.random.random() < 0.05:
            got.realize()

    def view(self, x, dim):
        order = self.random.sample(range(x.ndim), x.ndim)
        size = x.shape[dim] if x.ndim else 1
        start, step = self.random.randrange(size), self.random.randint(1, 2)
        factor = self.random.choice([n for n in range(1, x.numel() + 1) if x.numel() % n == 0])
        return [
            self.random.choice([
                lambda x: x.permute(order),
                lambda x: x.reshape(factor, -1),
                lambda x: x.flatten(dim),
                lambda x: x.movedim(dim, 0)[start::step].movedim(0, dim),
                lambda x: x.select(dim, start),
                lambda x: x.chunk(2, dim)[-1],
                lambda x: x.unsqueeze(dim).expand(*x.shape[:dim], 3, *x.shape[dim:]),
                lambda x: x.squeeze(),
            ])
        ]  # fmt: skip

    def arithmetic(self, x, _):
        dtype, number = self.random.choice(DTYPES[:-2]), self.random.randint(1, 3)
        function = self.random.choice([
            lambda x, y: x + y,
            lambda x, y: x + y,
            lambda x, y: x - y * number,
            lambda x, y: x * y,
            lambda x, y: x.maximum(y),
            lambda x, y: x.where(x > y, y),
            lambda x, y: (x <= y) ^ (y != number),
            lambda x, y: (x + y) // -number if (x + y).dtype != torch.uint8 else x,
            lambda x, y: x % (y.abs() + 1),
            lambda x, y: -x.abs(),
            lambda x, y: x.to(dtype),
            lambda x, y: x.clamp(0, number),
        ])  # fmt: skip
        return function, self.like(x)

    def reduce(self, x, dim):
        dims = self.random.sample(range(x.ndim), self.random.randint(1, x.ndim)) if x.ndim else 0
        keep = self.random.random() < 0.6
        other = self.tensor([*x.shape[-1:], self.random.choice(SIZES)], x.dtype, -1, 2)
        return self.random.choice([
            lambda x, _: x.sum(dims, keep),
            lambda x, _: x.sum(-1, keep),
            lambda x, _: x - x.amax(-1, True),
            lambda x, _: x.amin(dims, keep),
            lambda x, _: x.argmax(dim, keep),
            lambda x, _: (x > 0).any(dim, keep),
            lambda x, _: x.sign().prod(dim, keep),
            lambda x, _: x.cumsum(dim),
            lambda x, _: x.sort(dim=dim, stable=True, descending=keep).indices,
            lambda x, _: x.topk(1 + keep, dim).values,
            lambda x, y: x @ y,
            lambda x, y: (x @ y).relu() + 1,
        ]), other  # fmt: skip

    def move(self, x, dim):
        size = x.shape[dim] if x.ndim else 1
        vector, index = self.tensor([3], torch.int64, 0, size), self.tensor(x.shape, torch.int64, 0, size)
        return self.random.choice([
            lambda x, y, *_: cat([x, y.expand(x.shape), x], dim),
            lambda x, *_: call("pad", x, (2, 1), value=1),
            lambda x, *_: x.flip(dim),
            lambda x, *_: x.tril(1),
            lambda x, _, vector, __: x.index_select(dim, vector),
            lambda x, _, vector, __: x.movedim(dim, -1)[..., vector - 1],
            lambda x, _, __, index: x.gather(dim, index),
            lambda x, _, __, index: x.scatter(dim, index, 1),
            lambda x, _, __, index: x.float().scatter_add(dim, index, x.float()),
        ]), self.like(x), vector, index  # fmt: skip

    def write(self, x, dim):
        def copy(x, value):
            if isinstance(x, torch.Tensor):
                return x.copy_(value.clone())
            return x.set(value)

        def put(x, index):
            x[index] = 2
            return x

        if 0 in x.stride():
            return [lambda x: x]
        return self.random.choice([
            (lambda x, y: copy(x, y > 0), self.like(x)),
            (lambda x, y: copy(x, x.maximum(y.abs().to(x.dtype))), self.like(x)),
            (lambda x: copy(x, x.flip(dim)),),
            (lambda x: copy(x, x.transpose(0, dim)),),
            (put, self.tensor([2], torch.int64, 0, len(x) if x.ndim else 1)),
        ])  # fmt: skip

    def smooth(self, x, dim):
        return self.random.choice([
            lambda x, y: (x.float() * 0.1).exp() + y.float(),
            lambda x, y: x.float().tanh() * y.float().sigmoid(),
            lambda x, y: (x.float().abs() + 1).log() / (y.float().square() + 1).sqrt(),
            lambda x, _: x.float().softmax(dim),
            lambda x, _: x.float().mean(dim, True),
            lambda x, _: call("layer_norm", x.float(), x.shape[-1:], eps=0.1),
            lambda x, _: call("gelu", x.float()),
        ]), self.like(x)  # fmt: skip


def _broadcasts(shape, to):
    return len(shape) <= len(to) and all(a in (1, b) for a, b in zip(shape[::-1], to[::-1], strict=False))


def check_program(seed, device, fuse, steps=14):
    program = Program(seed, device)
    shape = [program.random.choice(SIZES[:5]), *program.random.choices(SIZES, k=2)]
    program.exact.append(program.tensor(shape[program.random.choice([0, 0, 1, 1, 2]) :]))
    for _ in range(steps):
        program.step()
    wanted = [
        (*pair, tolerance)
        for pool, tolerance in ((program.exact, 0), (program.rough, 1e-3))
        for pair in pool
        if pair is pool[-1] or program.random.random() < 0.25
    ]
    log, memories = program.log, program.memories
    written = [got for expected, got in program.exact if got._storage.is_bound]
    del program  # so that the other values are dead, and may be fused away
    first, *rest = [got for _, got, _ in wanted] + written
    plan = first.plan(*rest, fuse=fuse)
    assert tc.Plan.from_json(plan.to_json()) == plan
    first.realize(*rest, fuse=fuse)
    try:
        for expected, got, tolerance in wanted:
            assert_same(got, expected, tolerance)
        for expected, got in memories:
            assert_same(got, expected, 0)
    except AssertionError as error:
        raise AssertionError(f"seed {seed}, at lines {log}:\n{plan}\n{error}") from None
