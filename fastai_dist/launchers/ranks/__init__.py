"""What every launcher gives a rank: its program, console, output, debugger and temporary folder.

May import `process` and all below it.
"""
