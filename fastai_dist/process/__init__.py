"""The process layer: which rank this process is, how it joins and leaves its job, and how the ranks communicate.

state          `process_state()` and `current_job()`: the entry points
rank_info      reads the rank from each launcher's variables
rendezvous     connects the ranks
job            `Job`: collectives of objects, through the store (`messages`), and the process groups (`groups`)
collectives    collectives of tensors, over NCCL, gloo or `shared_memory`
exit_hooks     leaves the job at exit; `temporary` is a job that its processes outlive
files          lets every rank load a file that rank 0 saved
rng            the random generators, as one state
timing         the stopwatch and the profiler's labels
notices        warnings that are given once

Knows nothing of fastai.
May import `watchdog`, `backends`, `network`, `common`, `compat`, `settings` and `errors`.
"""
