"""The watchdog: heartbeats, stall detection and stack traces, so that a job always ends and says why.

monitor      the thread in each rank, which ends the job
connection   the signed TCP connection between two monitors
status       what a rank reports in a heartbeat
stalls       from the statuses to the rank that holds up the job, and the report
runs         ends the job when only some ranks leave a fit with an exception
stacks       stack traces
cleanup      exits at once, and leaves no worker or temporary file behind

May import `network`, `common`, `compat`, `settings` and `errors`.
"""
