"""Problems from SOL-ExecBench and FlashInfer-Bench files, to checked and timed kernels.

Reading. None of it runs a problem's code, or imports torch:
files.py        JSON as people save it, and errors that name the line
models.py       what the formats' models share
messages.py     warnings, and names made safe for a terminal
definition.py, workload.py, solution.py, trace.py   the four formats
expressions.py  arithmetic on axes
layouts.py      where the data sets keep their files
problem.py      a definition and its workloads, settled into cases

The sweep:
sweep.py        from paths to jobs, and from jobs to traces
job.py          what a worker needs, and the key for resuming
journal.py      the file of traces
reads.py        what a job read, which must be unchanged for its trace to be reused
executors.py, cluster.py   this machine, or a Dask cluster
machine.py      a machine's workers, and one job for each GPU
worker.py, forker.py       the two ends of a worker process
score.py, plot.py          the SOL score and the roofline plot

Inside a worker:
harness.py      one job, from start to end
functions.py    loads and calls the reference and the solution
snapshot.py     runs a solution as it was when the sweep started
watching.py     finds out what the job reads
matching.py, matches.py    the library op for a problem, and the table of those
valid.py        inputs for those problems that cannot be random
inputs.py, draws.py        the inputs, and the random ones' distributions
poison.py       makes memory that was never written show
comparison.py, sampling.py the dialects' rules
strict.py       our own rule
costs.py, timing.py        estimates, and measured times
"""
