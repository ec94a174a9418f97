import argparse
import collections
import multiprocessing
import os
import resource
import signal
import textwrap
import time
import traceback

import torch
from tirx_kernels import registry

import tirx_cuda as tc
from scripts import survey
from scripts.survey import attention, gemms, recurrences, rows  # noqa: F401 (they declare the cases)
from scripts.survey.cases import CASES, error
from scripts.survey.findings import FAULTS, NO_CASE
from tirx_cuda import emulator

ARCH = "sm_100a"
PROCESSORS = 4  # what persistent kernels are built for, so that each block takes several tiles


def largest_error(name, **options):
    module, case = registry.load_kernel(name, strict=True), CASES[name]
    torch.manual_seed(0)
    with emulator.options(**options), emulator.record() as launches:
        errors = [error(*compared) for compared in case.run(module, case.config(module))]
    assert launches, "no kernel was launched"
    return max(errors)


def outcome(name, seed):
    """A kernel that is reported runs again with no sanitizers, to be compared with torch."""
    try:
        return "clean", f"error {largest_error(name, seed=seed):.1e}"
    except emulator.KernelFault as fault:
        words, cause = FAULTS.get(name, (None, ""))
        if words is None or words not in str(fault):
            return "unexplained", f"\n{textwrap.indent(fault.details, '    ')}"
    try:
        return "real fault", f"error {largest_error(name, seed=seed, checks=False):.1e}; {cause}"
    except emulator.KernelFault as fault:
        return "fatal fault", f"{cause}; with no sanitizers it ends as {fault.kind}"


def work(name, options, pipe):
    resource.setrlimit(resource.RLIMIT_CPU, (options.seconds, options.seconds + 10))
    signal.signal(signal.SIGXCPU, signal.default_int_handler)  # which shows where it was
    try:
        verdict, text = outcome(name, options.seed)
    except (Exception, KeyboardInterrupt):
        verdict, text = "failed", f"\n{textwrap.indent(traceback.format_exc(-3), '    ')}"
    pipe.send((verdict, f"{time.process_time():.0f} s, {text}"))


def in_a_process(name, options):
    """Cases change their modules, and may run out of time."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=work, args=(name, options, theirs))
    process.start()
    theirs.close()
    try:
        return ours.recv()
    except EOFError:
        return "failed", f"it crashed, or took over {options.seconds} s"
    finally:
        process.join()


def main():
    parser = argparse.ArgumentParser(description=survey.__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="kernels; all of them by default")
    parser.add_argument("--seconds", type=int, default=300, help="the CPU time that a kernel may take")
    parser.add_argument("--seed", type=int, help="shuffles the order of blocks and warps")
    options = parser.parse_args()
    names = [name for name, record in registry.kernel_index().items() if ARCH in record.runtime_cuda_archs]
    if unknown := set(options.names) - set(names):
        parser.error(f"no such kernel for {ARCH}: {', '.join(sorted(unknown))}")
    os.environ["TIRX_PREPARE_NUM_SMS"] = str(PROCESSORS)
    torch.set_num_threads(1)
    counts = collections.Counter()
    with tc.emulate(ARCH):
        for name in options.names or names:
            verdict, text = ("no case", NO_CASE[name]) if name in NO_CASE else in_a_process(name, options)
            print(f"{name}: {verdict}: {text}", flush=True)
            counts[verdict] += 1
    print(f"{counts['clean'] + counts['real fault']} of {counts.total()} agree with torch: {dict(counts)}")
    return bool(counts["failed"] or counts["unexplained"])


if __name__ == "__main__":
    raise SystemExit(main())
