"""The CUDA kernels that torch.compile would generate, on a machine with no GPU.

Getting them means patching private parts of torch (2.13), so that happens in a child process.
"""

import dataclasses
import importlib.util
import pickle
import re
import subprocess
import sys
import tempfile
import types
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
import triton

from scripts.baselines.compiled import Baseline

WIDTH = 4096
_MATRIX, _ROW = (4096, WIDTH), (WIDTH,)


def rmsnorm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    v = x.float()
    return (v * torch.rsqrt((v * v).mean(-1, keepdim=True) + 1e-6) * weight).to(x.dtype)


# name: the function, then the shapes of its bf16 arguments
CASES = {
    "rmsnorm": (rmsnorm, _MATRIX, _ROW),
    "softmax": (lambda x: x.softmax(-1), _MATRIX),
    "silu_mul": (lambda gate, up: F.silu(gate) * up, _MATRIX, _MATRIX),
    "layernorm_gelu": (lambda x, w: F.gelu(F.layer_norm(x, _ROW, w)), _MATRIX, _ROW),
}


def rmsnorm_residual(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    total = x + residual
    return total, F.rms_norm(total, _ROW, weight, 1e-6)


def rope(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


# Only the graph compiler is compared with these.
GRAPH_CASES = {
    "rmsnorm_residual": (rmsnorm_residual, _MATRIX, _MATRIX, _ROW),
    "rope": (rope, (4096, 32, 128), (4096, 1, 128), (4096, 1, 128)),
}


def build(name: str, capability: int = 90) -> Baseline:
    """One of `CASES`, with Inductor's first autotuning choice for an H100, compiled for sm_<capability>."""
    return _build_all(capability, tuple(CASES if name in CASES else GRAPH_CASES))[name]


@cache
def _build_all(capability: int, names: tuple[str, ...]) -> dict[str, Baseline]:
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "kernels.pickle")
        command = [sys.executable, "-m", __spec__.name, str(capability), str(result), *names]
        child = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
        if child.returncode:
            raise RuntimeError(f"Inductor's kernels could not be generated:\n{child.stderr[-4000:]}")
        return {name: Baseline(**fields) for name, fields in pickle.loads(result.read_bytes()).items()}


def _pretend_h100() -> None:
    import torch.utils._triton
    from torch._inductor.runtime.hints import DeviceProperties

    h100 = {
        "major": 9,
        "multi_processor_count": 132,
        "regs_per_multiprocessor": 65536,
        "max_threads_per_multi_processor": 2048,
        "max_threads_per_block": 1024,
        "warp_size": 32,
    }
    properties = types.SimpleNamespace(
        name="NVIDIA H100", minor=0, total_memory=80 << 30, L2_cache_size=50 << 20, gcnArchName="", **h100
    )
    torch.cuda.get_device_properties = lambda *args, **kwargs: properties
    torch.cuda.get_device_capability = lambda *args, **kwargs: (9, 0)
    torch.cuda.current_device = lambda: 0
    DeviceProperties.create = classmethod(lambda cls, _: cls(type="cuda", index=0, cc=90, **h100))
    torch.utils._triton.triton_hash_with_backend = lambda: "offline"
    torch.utils._triton.has_triton = lambda: True
    importlib.import_module("torch._inductor.scheduler").has_triton = lambda: True


def _wrapper_source(function: Callable[..., object], *shapes: tuple[int, ...]) -> str:
    """Inductor's generated module for `function` on bf16 CUDA tensors of these shapes."""
    from torch._inductor.debug import DebugContext
    from torch._inductor.decomposition import select_decomp_table
    from torch._inductor.graph import GraphLowering
    from torch._inductor.virtualized import V
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import ShapeEnv
    from torch.fx.passes.fake_tensor_prop import FakeTensorProp
    from torch.utils._pytree import tree_leaves

    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
    with mode:
        on_cpu = [torch.empty(shape, dtype=torch.bfloat16) for shape in shapes]
        module = make_fx(lambda *args: tree_leaves(function(*args)), select_decomp_table())(*on_cpu)
        inputs = [torch.empty(shape, dtype=torch.bfloat16, device="cuda:0") for shape in shapes]
    FakeTensorProp(module, mode).propagate_dont_convert_inputs(*inputs)
    with V.set_fake_mode(mode), V.set_debug_handler(DebugContext()):
        graph = GraphLowering(module, example_inputs=inputs, shape_env=mode.shape_env, is_inference=True)
        with V.set_graph_handler(graph), V.set_extern_kernel_nodes([]):
            graph.run(*inputs)
            return graph.codegen()[0].value


def _compile(case: str, capability: int, folder: Path) -> Baseline:
    pattern = r"async_compile\.triton\('(\w+)', '''(.*?)''', device_str"
    ((name, body),) = re.findall(pattern, _wrapper_source(*(CASES | GRAPH_CASES)[case]), re.DOTALL)
    path = folder / f"{name}.py"
    path.write_text(body.replace("triton_helpers.set_driver_to_gpu()", ""))
    spec = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    tuner = getattr(module, name)
    meta, config = tuner.triton_meta, tuner.configs[0]
    constants = meta["constants"] | config.kwargs
    source = triton.compiler.ASTSource(tuner.fn, meta["signature"], constants, meta["configs"][0])
    options = {"num_warps": config.num_warps, "num_stages": config.num_stages}
    return Baseline.from_source(source, capability, options)


if __name__ == "__main__":
    _pretend_h100()
    target, output = int(sys.argv[1]), Path(sys.argv[2])
    built = {case: dataclasses.asdict(_compile(case, target, output.parent)) for case in sys.argv[3:]}
    output.write_bytes(pickle.dumps(built))
