"""Finds out what a job reads, from inside its process. It is never undone, since that process then ends.

Python reports every file that it opens. NVRTC and safetensors open theirs natively, so we wrap those two.
If the user's code starts a program or loads a library itself, we cannot know, and say so.
"""

import contextlib
import functools
import importlib.util
import os
import re
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import platformdirs
import safetensors
from cuda.bindings import nvrtc

from tirx_cuda.compiler import cache
from tirx_cuda.workloads import reads

_SYSTEM = ("/proc", "/sys", "/dev", "/etc", "/lib", "/lib64", "/bin", "/usr/lib", "/usr/lib64", "/usr/bin")
_SOURCES = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".inc", ".inl")
_FOREIGN = ("subprocess.Popen", "os.system", "os.posix_spawn", "os.fork", "ctypes.dlopen")  # audit events
_BAD_ARGUMENTS = (TypeError, ValueError, OSError)  # which the call that we watch will report
_LIBRARY = ("os", "collections", "_collections_abc", "subprocess", "multiprocessing", "ctypes")
_INCLUDE = re.compile(rb'#\s*include\s*([<"])([^>"\n]+)')

# A name, and its digest. None withdraws it, since the job itself writes that file.
Report = Callable[[tuple[str, str | None]], None]


def is_users(path: str) -> bool:
    """Whether a file is neither the system's, an installed package's, ours nor in a cache."""
    path = os.path.abspath(path)
    return not (path.startswith(_not_users()) or "/site-packages/" in path or "/dist-packages/" in path)


@functools.cache
def _not_users() -> tuple[str, ...]:
    python = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "scripts")]
    libraries = [Path(sys.base_prefix, "lib"), Path(__file__).parent.parent, "/usr/share", "/usr/local/cuda"]
    caches = [cache.folder(), Path.home() / ".triton", platformdirs.user_cache_path("torch_extensions")]
    folders = (f"{os.path.abspath(str(folder))}/" for folder in (*_SYSTEM, *python, *libraries, *caches))
    return (*folders, os.path.join(tempfile.gettempdir(), "torchinductor_"))


class Watcher:
    def __init__(self, base: Path, scratch: Path, report: Report) -> None:
        """Names are from `base`. `scratch` is the job's own folder."""
        self._base, self._scratch, self._report = base, f"{scratch}/", report
        self._names: set[str] = set()
        self._lock, self._is_busy, self._pid = threading.RLock(), False, os.getpid()
        self._mapped = _mapped_files()
        _not_users()
        sys.addaudithook(self._audit)
        self._before(nvrtc, "nvrtcCreateProgram", lambda source, *_, **__: self._includes(source, ""))
        for module in (
            safetensors,
            *map(importlib.import_module, ("safetensors.numpy", "safetensors.torch")),
        ):
            self._before(module, "safe_open", lambda filename, *_, **__: self._file(filename))
        self._before(type(os.environ), "__getitem__", self._variable)

    def finish(self) -> None:
        """Notes the libraries and other files that native code has mapped."""
        with self._alone():
            for path in _mapped_files() - self._mapped:
                self._file(path)

    @contextlib.contextmanager
    def _alone(self) -> Iterator[bool]:
        """Gives False for the watcher's own reads."""
        with self._lock:
            was_busy, self._is_busy = self._is_busy, True
            try:
                yield not was_busy
            finally:
                self._is_busy = was_busy

    def _guarded(self, note: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if os.getpid() == self._pid:
            with self._alone() as is_theirs, contextlib.suppress(*_BAD_ARGUMENTS):
                if is_theirs:
                    note(*args, **kwargs)

    def _before(self, owner: Any, name: str, note: Callable[..., None]) -> None:
        original = getattr(owner, name)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            self._guarded(note, *args, **kwargs)
            return original(*args, **kwargs)

        setattr(owner, name, wrapper)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(args[0], int):
            self._guarded(self._file, args[0], is_written=args[2] & os.O_ACCMODE != os.O_RDONLY)
        elif event in ("os.remove", "os.rename"):
            self._guarded(self._file, args[event == "os.rename"], is_written=True)
        elif event in _FOREIGN:
            self._guarded(self._program, args[1] if event == "subprocess.Popen" else ())

    def _program(self, command: Any) -> None:
        if _is_asked_by_user():
            self._report((reads.UNSEEN, reads.UNSEEN))
        for word in command if isinstance(command, list | tuple) else ():  # a compiler's sources, say
            if os.path.isfile(word):
                self._file(word)

    def _file(self, given: Any, is_written: bool = False, is_header: bool = False) -> None:
        path = os.fsdecode(given)
        if path.endswith(".pyc") and "__pycache__" in path:
            path = importlib.util.source_from_cache(path)
        if not is_users(path) or os.path.abspath(path).startswith(self._scratch) or os.path.isdir(path):
            return
        if os.path.isabs(path):
            name = os.path.join(".", os.path.relpath(path, self._base))
        else:
            name = reads.HERE + os.path.normpath(path)
        if is_written:
            self._names.add(name)
            self._report((name, None))
        elif self._add(name) and (is_header or path.endswith(_SOURCES)) and os.path.isfile(path):
            self._includes(Path(path).read_bytes(), os.path.dirname(path))

    def _includes(self, source: bytes, folder: str) -> None:
        """Whatever the preprocessor's conditions say. One that is missing counts if it may be the user's."""
        for mark, found in _INCLUDE.findall(source):
            name = os.fsdecode(found)
            path = os.path.join(folder, name)
            if os.path.isfile(path) or os.path.isabs(name) or mark == b'"':
                self._file(path, is_header=True)

    def _variable(self, environment: object, key: str) -> None:
        """Only if the user's own code asks for it. Libraries read dozens."""
        if environment is os.environ and _is_asked_by_user():
            self._add("$" + key)

    def _add(self, name: str) -> bool:
        if is_new := name not in self._names:
            self._names.add(name)
            self._report((name, reads.digest(name, self._base)))
        return is_new


def _is_asked_by_user() -> bool:
    """Whether the call that we watch came from the user's code, by way of nothing but Python's library."""
    frame: Any = sys._getframe()
    while frame and (
        frame.f_globals is globals() or str(frame.f_globals.get("__name__")).split(".")[0] in _LIBRARY
    ):
        frame = frame.f_back
    return bool(frame) and not frame.f_code.co_filename.startswith("<") and is_users(frame.f_code.co_filename)


def _mapped_files() -> set[str]:
    paths = (
        line.partition(" /")[2] for line in Path("/proc/self/maps").read_text(errors="replace").split("\n")
    )
    return {f"/{path}" for path in paths if path and os.path.isfile(f"/{path}")}
