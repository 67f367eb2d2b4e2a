"""The watchdog: heartbeats, stall detection and stack traces, so that a job always ends and says why.

May import `network`, `common` and `compat`.
"""
