"""`build`, and the `Kernel` that it returns."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from tirx_cuda.arch import Arch, get_arch
from tirx_cuda.compiler import modules, toolkit
from tirx_cuda.compiler.program import Program, Resources, compile_function
from tirx_cuda.errors import ArchError, BuildError, Error, LaunchError
from tirx_cuda.loader import arguments, driver, history
from tirx_cuda.runtime import custom_op, emulated, gpu, gradients
from tirx_cuda.runtime.export import writing
from tirx_cuda.runtime.tensors import is_on_gpu, is_tensor
from tirx_cuda.runtime.timing import Timing, time_on_gpu


def build(func: Any, arch: str | None = None, fast_math: bool = False, *, select: bool = True) -> Kernel:
    """Compile a `@T.prim_func`, or a module of them, to a cubin. It needs no GPU, driver or toolkit.

    arch: such as `"sm_80"`. The default is the GPU present, or else `"sm_90a"`.
    fast_math: allow approximate division and functions, and flush subnormal numbers to zero.
    select: rewrite what a rule of instruction selection matches.

    `result["name"]` is each public function of a module. The result itself is the only one, or else `main`.
    """
    target, parts = gpu.target_arch(arch), modules.split(func)
    if not parts:
        raise BuildError("the module has no public function")

    @functools.cache
    def named(name: str) -> Kernel:
        if name not in parts:
            raise BuildError(f"the module has no public function called {name!r}; it has {', '.join(parts)}")
        compile_for = functools.partial(
            compile_function, parts[name], fast_math=bool(fast_math), select=bool(select)
        )
        return Kernel(compile_for(target), compile_for, named if len(parts) > 1 else None)

    if len(parts) == 1 or "main" in parts:
        return named("main" if "main" in parts else next(iter(parts)))
    for name in parts:
        if not modules.is_called(name, parts):
            named(name)
    return _Unchosen(list(parts), named)


class Kernel:
    """A compiled function. Call it with its arguments in order.

    CUDA tensors run on their GPU, on torch's current stream. CPU tensors and NumPy arrays run in the
    emulator. Either way the kernel works on the tensors' own memory.
    """

    __iter__ = None  # or Python would try `self[0]`

    def __init__(
        self,
        program: Program,
        compile_for: Callable[[Arch], Program] | None = None,
        named: Callable[[str], Kernel] | None = None,
        is_users: bool | None = None,
    ) -> None:
        self._program, self._compile_for, self._named = program, compile_for, named
        # The library sees to it that its own kernels are given no tensors whose overlap could harm them.
        self._checks_overlap = compile_for is not None if is_users is None else is_users
        custom_op.kernels[id(self)] = self

    def __getitem__(self, name: str) -> Kernel:
        """The public function of this name, in the module that was built."""
        if self._named is None and name != self.name:
            raise BuildError(f"there is no function called {name!r}, only {self.name}")
        return self if self._named is None else self._named(name)

    def __repr__(self) -> str:
        return f"<Kernel {self.name}({', '.join(self._program.parameters)}) for {self.arch}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernel, (self._program, None, None, self._checks_overlap)

    @property
    def name(self) -> str:
        return self._program.name

    @property
    def arch(self) -> str:
        return self._program.arch

    @property
    def cuda_source(self) -> str:
        """Exactly what NVRTC compiled."""
        return self._program.cuda_source

    @property
    def ptx(self) -> str:
        return self._program.ptx

    @property
    def cubin(self) -> bytes:
        return self._program.cubin

    @functools.cached_property
    def sass(self) -> str:
        return toolkit.disassemble(self.cubin)

    @property
    def resources(self) -> Resources:
        return self._program.resources

    @property
    def rules(self) -> dict[str, int]:
        """The rules of instruction selection that fired, and at how many places."""
        return dict(self._program.rules)

    def __call__(self, *args: Any) -> None:
        if is_dynamo_compiling():
            return gradients.traced_writes(custom_op.call(self, args), args)
        if custom_op.count_modes() and (mode := custom_op.launch_mode()):
            return mode.launch(self, args)
        history.refuse_recording(self._program.name)
        on_gpu, written = _is_for_gpu(args), self._program.written
        try:
            kernel = self._for_overlaps if self._checks_overlap and arguments.overlap(args, written) else self
            if on_gpu:
                arguments.in_stream_order(kernel._on_gpu, args)
            else:
                kernel._emulated(*args)
        except LaunchError:
            raise
        except (Error, KeyboardInterrupt):  # which leave the tensors partly written
            arguments.mark_written(self.name, args, written)
            raise
        except (*driver.ARGUMENT_ERRORS, RuntimeError) as error:
            if on_gpu:
                raise driver.explain(error, self.name, self.arch) from None
            raise LaunchError(f"{self.name}: {error}") from None
        arguments.mark_written(self.name, args, written)
        return None

    def export(self, path: writing.Location, archs: writing.Archs = None) -> None:
        """Write an artifact that `load` launches without the compiler.

        archs: such as `["sm_80", "sm_90a"]`. The default is this kernel's own.
        """
        programs = [self._program_for(arch) for arch in writing.chosen_archs(archs, lambda: self.arch)]
        writing.write_kernel(path, programs, self._checks_overlap)

    def benchmark(self, *args: Any, repeats: int = 50) -> Timing:
        """Time calls on the GPU with CUDA events, each with a cold L2 cache."""
        if not _is_for_gpu(args):
            raise LaunchError(
                f"{self.name}: benchmark needs CUDA tensors, since the emulator's time says nothing of a "
                "GPU's; for counts, call the kernel inside emulator.record()"
            )
        index = next(arg for arg in args if is_tensor(arg)).__dlpack_device__()[1]
        return time_on_gpu(lambda: self(*args), torch.device("cuda", index), repeats)

    def built_for(self, arch: str | Arch) -> Kernel:
        """The same function, built for another architecture."""
        return Kernel(self._program_for(get_arch(arch)), self._compile_for, None, self._checks_overlap)

    def _program_for(self, arch: Arch) -> Program:
        if arch.name == self.arch:
            return self._program
        if self._compile_for is None:
            raise ArchError(
                f"{self.name} was built for {self.arch}, and cannot be built again for {arch}: it was "
                "unpickled, or it is one of the library's, which must be given arch="
            )
        return self._compile_for(arch)

    @functools.cached_property
    def _for_overlaps(self) -> Kernel:
        return Kernel(self._program.for_overlapping_tensors())

    @functools.cached_property
    def _on_gpu(self) -> Callable[..., Any]:
        return gpu.launcher(self._program)

    @functools.cached_property
    def _emulated(self) -> Callable[..., Any]:
        return emulated.launcher(self._program)


class _Unchosen(Kernel):
    """A module that has several public functions and no `main`. It can only be asked for one of them."""

    def __init__(self, names: list[str], named: Callable[[str], Kernel]) -> None:
        self._names, self._named = names, named

    def __repr__(self) -> str:
        return f"<Kernels {', '.join(self._names)}>"

    def __getattr__(self, attribute: str) -> Any:
        if attribute != "_program":
            raise AttributeError(attribute)
        names = ", ".join(self._names)
        raise LaunchError(
            f"the module has the public functions {names}; choose one, as in built[{self._names[0]!r}]"
        )


def _is_for_gpu(args: tuple[Any, ...]) -> bool:
    """One CUDA tensor decides it; the host function then checks that the others agree."""
    for arg in args:  # noqa: SIM110 - a generator would cost as much as the launch
        if is_tensor(arg) and is_on_gpu(arg):
            return True
    return False
