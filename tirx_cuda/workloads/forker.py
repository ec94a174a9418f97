"""The program of a worker process. It imports torch and TVM once, then forks a fresh process for each job.

It receives (job, folder, gpu). For each it sends None once its imports are done, any notes (str) and reads
(tuple), the trace if there is one, and the job's exit code (int). When the other end closes, however that
came about, it kills its whole process group.
"""

import faulthandler
import importlib
import multiprocessing
import os
import shutil
import signal
import sys
from multiprocessing.connection import Connection, wait
from pathlib import Path

from tirx_cuda.workloads.job import Job

OUTPUT = "output.txt"  # in the job's folder: what it printed


def serve(connection: Connection, has_gpu: bool) -> None:
    # CUDA does not survive a fork, and importing TVM may start it.
    early = ["torch"] if has_gpu else ["tirx_cuda.workloads.harness", "torch._dynamo"]
    try:
        for module in early:
            importlib.import_module(module)
        while True:
            job, folder, gpu = connection.recv()
            process = multiprocessing.get_context("fork").Process(
                target=_work, args=(connection, job, folder, gpu)
            )
            process.start()
            # Not the process's sentinel: a child that it leaves behind would hold that open.
            while process.is_alive():
                if connection in wait([connection, process.sentinel], timeout=1):
                    shutil.rmtree(folder, ignore_errors=True)
                    raise EOFError
            connection.send(process.exitcode)
    except (EOFError, ConnectionError):
        os.killpg(0, signal.SIGKILL)


def _work(connection: Connection, job: Job, folder: Path, gpu: int | None) -> None:
    output = os.open(folder / OUTPUT, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output, stream.fileno())
    faulthandler.enable()
    from tirx_cuda.workloads import harness, watching

    watcher = watching.Watcher(job.options.folder, folder, connection.send)
    connection.send(None)
    trace = harness.evaluate(job, folder, gpu, connection.send)
    watcher.finish()
    connection.send(trace)
    os._exit(0)  # without waiting for threads that a solution started


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), has_gpu=sys.argv[2] == "True")
