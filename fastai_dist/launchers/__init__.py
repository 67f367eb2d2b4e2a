"""Ways to start a job: the command line, a notebook on every rank, and `launch(fn)`."""
