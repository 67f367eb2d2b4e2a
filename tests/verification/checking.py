"""What the tests of `verify_distributed` share."""

import io
from contextlib import redirect_stdout


def verdict(learn, **options):
    """The table that this rank printed, and the message of the error, if there was one."""
    from fastai_dist.errors import DistributedError

    printed = io.StringIO()
    try:
        with redirect_stdout(printed):
            learn.verify_distributed(**options)
    except DistributedError as error:
        return printed.getvalue(), str(error)
    return printed.getvalue(), None


def lines(table):
    """The table's verdicts, by the name of the line."""
    cells = [line.strip().split("  ") for line in table.splitlines()[2:]]
    return {line[0]: line[-1].strip() for line in cells}


def assert_all_pass(results):
    """`results` has each rank's verdicts, by case. All was compared."""
    failures = []
    for case, (table, _) in results[0].items():
        found = lines(table)
        errors = [own[case][1] for own in results if own[case][1]]
        not_same = {name for name, said in found.items() if said != "same"}
        is_complete = {"training loss", "gradients", *["valid_loss"] * (case != "no validation set")} <= set(found)
        if errors or not_same or not is_complete:
            failures.append(f"--- {case}\n{table}{errors[:1]}")
    assert not failures, "\n".join(failures)
