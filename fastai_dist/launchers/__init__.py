"""Starting jobs: the `fastai-dist` command (`cli.py`, `doctor.py`) and `launch(fn)`.

`local` runs one machine's ranks, and `cluster` joins several machines. `notebook` and `function` are programs for those
ranks to run. `transfer` copies a session into workers, and `ranks` has what all of these share.

May import `coordination` and all below it.
"""
