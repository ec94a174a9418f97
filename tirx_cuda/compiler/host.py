"""A host function as assembly, which the disk cache can hold and which loads in a few milliseconds.

LLVM takes several times as long to compile its own IR, and TVM can load an object file only through a linker.
So the assembly is loaded inside a small module of IR, which also says what the function's calls reach:
the GPU, or the emulator.
"""

import contextlib
import os
import re
import threading
from collections.abc import Mapping
from typing import Any

import tvm_ffi
from tvm import ir, tirx
from tvm.target import Target

from tirx_cuda.tvm_compat.backend import codegen_build
from tirx_cuda.tvm_compat.ffi import crosses_ffi

# TVM's calls for global memory that the host code allocates. Each is a variable that points to a function.
ALLOCATE, FREE = "__TVMBackendAllocWorkspace", "__TVMBackendFreeWorkspace"

_BODY = "tirx_cuda_host"
_BLANK = "tirx_cuda_blank_"
_VARIABLE = re.compile(r"(?m)^(@\w+) = linkonce .*")  # TVM sets each when it loads the module
_UNWANTED = (  # debugging records, a second name for the function, and a constructor that does nothing
    *(r"\n +#dbg_.*", r", !dbg !\d+", r" !dbg !\d+", r"\n!llvm\.dbg\.cu.*"),
    *(r"\ndefine weak .*@__tvm_ffi_main\([^}]*}", r"\n@llvm\.global_ctors.*"),
)
_HALF_CONVERSIONS = re.compile(r"\ndefine weak [^\n]*@__(?:truncsfhf2|extendhfsf2)\(.*?\n}", re.DOTALL)
_ENTRY = """
declare hidden i32 @{body}(ptr, ptr, i32, ptr)
define i32 @"__tvm_ffi_{name}"(ptr %self, ptr %arguments, i32 %count, ptr %result) noinline optnone {{
  %status = tail call i32 @{body}(ptr %self, ptr %arguments, i32 %count, ptr %result)
  ret i32 %status
}}
"""


def blank(name: str) -> ir.Expr:
    """An int64 constant whose value is not known yet. `filled` supplies it, once the code is assembled."""
    return tirx.call_extern("int64", _BLANK + name)


def in_words(name: str) -> str:
    """The same, for an error's message."""
    return f"<{_BLANK}{name}>"


def filled(module: str, blanks: Mapping[str, int]) -> str:
    module = re.sub(in_words(r"(\w+)"), lambda match: str(blanks[match[1]]), module)
    return module + "".join(f"@{_BLANK}{name} = internal constant i64 {n}\n" for name, n in blanks.items())


def assembled(host: ir.IRModule, name: str) -> str:
    """A module of LLVM IR that holds the assembly, and lacks what `filled` and `linked` add.

    Optimising would take twice as long, to save about 40 nanoseconds in a call.
    """
    _, finalise, _ = tirx.get_tir_pipeline("tirx")
    host = finalise()(tvm_ffi.structural_map(host, (tirx.AssertStmt, crosses_ffi(_with_one_message))))
    text = codegen_build(host, Target({"kind": "llvm", "opt-level": 0})).inspect_source("ll")
    for pattern in _UNWANTED:
        text = re.sub(pattern, "", text)
    text = re.sub(rf"call i64 (@{_BLANK}\w+)\(\)", r"load i64, ptr \1", text)
    text = re.sub(rf"declare i64 (@{_BLANK}\w+)\(\).*", r"\1 = external hidden constant i64", text)
    if " half" not in (bare := _HALF_CONVERSIONS.sub("", text)).replace(
        "declare half @llvm.fabs.f16(half)", ""
    ):
        text = bare
    text = re.sub(rf'@"?__tvm_ffi_{re.escape(name)}"?\(', f"@{_BODY}(", text)
    text = re.sub(r"(?m)^define (dllexport|weak dso_local) ", "define internal ", text)
    assembly = loaded(_VARIABLE.sub(r"\1 = external global ptr", text)).inspect_source("s")
    assembly = re.sub(r"\n\t\.(cfi_|type|size).*", "", assembly)  # only debuggers read these
    escaped = assembly.replace("\\", "\\5c").replace('"', "\\22")
    variables = [f"{variable} = global ptr null" for variable in _VARIABLE.findall(text)]
    lines = [*re.findall(r"(?m)^target .*", text), f'module asm "{escaped}"', *variables]
    return "\n".join(lines) + _ENTRY.format(body=_BODY, name=name)


def _with_one_message(check: tirx.AssertStmt) -> tirx.Stmt:
    """TVM passes a message in up to twelve parts, and that would be most of the code."""
    message = "".join(str(part.value) for part in check.message_parts)
    raised = tirx.call_extern("void", "TVMFFIErrorSetRaisedFromCStr", check.error_kind, message)
    failure = [tirx.Evaluate(raised), tirx.Evaluate(ir.Call("tirx.tvm_throw_last_error", [], ret_ty="int32"))]
    return tirx.IfThenElse(check.condition, tirx.Evaluate(0), tirx.SeqStmt(failure))


def linked(module: str, routines: Mapping[str, str], renamed: Mapping[str, str] | None = None) -> str:
    """routines: IR to add if the module uses the symbol that is its key.

    renamed: other names for the kernels and the global functions that it looks up.
    """
    for old, new in (renamed or {}).items():
        module = module.replace(f".asciz\t\\22{old}\\22", f".asciz\t\\22{new}\\22")
    added = "".join(definition for symbol, definition in routines.items() if symbol in module)
    for variable in re.findall(r"(?m)^(@\w+) = ", added):  # or TVM would set it to a function of its own
        module = module.replace(f"{variable} = global ptr null\n", "")
    return module + added


def loaded(module: str) -> Any:
    """LLVM IR as a module of TVM's. It is compiled when it is first asked for a function.

    TVM reads IR only from a path. That of a pipe lets a kernel run even if the disk is full.
    """
    load = tvm_ffi.get_global_func("ffi.Module.load_from_file.ll")
    load.release_gil = True
    reader, writer = os.pipe()

    def send() -> None:
        with contextlib.suppress(BrokenPipeError), open(writer, "wb") as pipe:
            pipe.write(module.encode())

    with open(reader, "rb"):
        threading.Thread(target=send, daemon=True).start()
        return load(f"/proc/self/fd/{reader}", "ll")
