"""What the launchers share: their options, a rank's program, output and debugger, and the job's temporary folder.

May import `process` and all below it.
"""
