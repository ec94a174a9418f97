"""Checks and times tirx-cuda's library on this machine's GPU, and writes one JSON report.

A fault spoils a CUDA context and a deadlock never returns, so the checks run in a child process. When it
dies or falls silent, that check is marked and a new child goes on from the next, unless several in a row
have ended in the same way.
"""

import argparse
import collections
import json
import os
import queue
import re
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Record = dict[str, Any]

_GOOD = ("passed", "launched")  # the second is a rehearsal's word for what was too large to emulate
_REPORT = re.compile(rb'\Z|\{\s*"version": \d+,\s*"bundle":')  # or an empty file
_MOST_ALIKE = 3  # children that may end in the same way, one after another
_FATAL = ("error", "crashed", "hung")  # each costs a new child, and so seconds of importing torch
_SLOWNESS = {"start": 12, "compiled": 12, "timing": 3}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("gpu-check.json"), help="the report")
    parser.add_argument("--only", default="", metavar="REGEX", help="run the checks whose names match")
    parser.add_argument("--seconds", type=float, default=450, help="stop after this long")
    parser.add_argument(
        "--patience", type=float, default=10, help="seconds after which a small check has hung"
    )
    parser.add_argument("--machine", default="machine:Gpu", help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.output = output = options.output.resolve()
    if output.exists() and not (output.is_file() and _REPORT.match(output.read_bytes())):
        parser.error(f"{output} exists, and is not a report; choose another name, or delete it first")
    return options


def write(path: Path, text: str) -> None:
    """Replaces the file whole, and keeps its permissions."""
    try:
        path.touch()
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            (unfinished := Path(folder, path.name)).write_text(text)
            unfinished.chmod(path.stat().st_mode)
            unfinished.replace(path)
    except OSError as error:
        sys.exit(f"cannot write {path}: {error.strerror}")


def work(
    folder: Path, options: argparse.Namespace, checks: dict[int, Record], deadline: float
) -> Iterator[Record]:
    """From one child: a description of the machine, then a result for each check for as long as it lasts."""
    reader, writer = os.pipe()  # its own, since libraries print
    command = [sys.executable, str(folder / "worker.py"), str(writer), options.machine, *map(str, checks)]
    paths = os.pathsep.join(filter(None, [str(folder / "site"), os.environ.get("PYTHONPATH")]))
    child = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": paths}, pass_fds=[writer])
    os.close(writer)
    lines: queue.Queue[str] = queue.Queue()

    def listen() -> None:
        with open(reader) as pipe:
            for line in pipe:
                lines.put(line)
        lines.put("")

    threading.Thread(target=listen, daemon=True).start()
    try:
        for kind in ["start", *(check["kind"] for check in checks.values())]:
            patience = options.patience * _SLOWNESS.get(kind, 1)
            started = time.monotonic()
            try:
                line = lines.get(timeout=max(0, min(patience, deadline - started)))
            except queue.Empty:
                yield {"status": "hung" if started + patience < deadline else "not run"}
                return
            result = json.loads(line) if line else {"status": "crashed", "exit_code": child.wait()}
            yield result | {"seconds": round(time.monotonic() - started, 2)}
            if result["status"] in ("crashed", "error"):  # the context may be spoilt
                return
    finally:
        child.kill()


def cause_of(result: Record) -> str:
    """Why a child ended, without the names and numbers that differ from one check to the next."""
    error = re.findall(r"(?m)^[\w.]*(?:Error|Exception)\b.*", result.get("error", ""))[-1:]
    plain = re.sub(r"(?<=: )\w+: |\d+", "", "".join(error))  # a kernel's name comes first in our errors
    return f"{result['status']} {result.get('exit_code')} {plain}"


def main() -> int:
    options, started = parse_options(), time.monotonic()
    with tempfile.TemporaryDirectory() as name, zipfile.ZipFile(Path(__file__).parent) as bundle:
        bundle.extractall(name)
        plan = json.loads(bundle.read("plan.json"))
        waiting = {
            i: check for i, check in enumerate(plan["checks"]) if re.search(options.only, check["name"])
        }
        if not waiting:
            sys.exit(f"no check's name matches {options.only!r}")
        results = {i: {"name": check["name"], "status": "not run"} for i, check in waiting.items()}
        report = {"version": 1, "bundle": plan["bundle"], "machine": None, "checks": list(results.values())}

        def save() -> None:
            report["summary"] = collections.Counter(result["status"] for result in results.values())
            report["seconds"] = round(time.monotonic() - started, 1)
            write(options.output, json.dumps(report, indent=1))

        save()
        alike: list[Record] = []
        while waiting and time.monotonic() < started + options.seconds and len(alike) < _MOST_ALIKE:
            answers = work(Path(name), options, waiting, started + options.seconds)
            machine = next(answers)
            report["machine"] = report["machine"] or machine
            if machine["status"] != "ready":
                print(f"cannot start: {machine}", file=sys.stderr)
                answers.close()
                break
            for answer, index in zip(answers, list(waiting), strict=False):
                results[index].update(answer)
                print(f"{answer['status']:9}{waiting.pop(index)['name']}", flush=True)
                if answer["status"] not in _FATAL:
                    alike.clear()
                elif alike and cause_of(alike[0]) == cause_of(answer):
                    alike.append(results[index])
                else:
                    alike[:] = [results[index]]
                save()
        if len(alike) >= _MOST_ALIKE:
            first = report["stopped_by"] = alike[0]
            details = first.get("error") or first.get("exit_code", "no answer in time")
            print(
                f"stopped: {len(alike)} checks in a row ended alike; --only can leave them out. "
                f"The first was {first['name']}, with the status {first['status']}:\n{details}",
                file=sys.stderr,
            )
        save()
    print(f"{options.output}: {dict(report['summary'])} in {report['seconds']} s")
    return int(any(result["status"] not in _GOOD for result in results.values()))


sys.exit(main())
