"""Running a saved notebook on every rank. Each rank is a `runner.py` process, which drives an IPython kernel.

Kernels load `kernel_patches.py` and `shell_commands.py` by their paths, so those two import nothing of this package.

May import `launchers.ranks`, and `process` and all below it.
"""
