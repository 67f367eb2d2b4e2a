"""Running a notebook on every rank, each in a kernel of its own."""
