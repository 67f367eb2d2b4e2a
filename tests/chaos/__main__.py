"""A seeded chaos run: `python -m tests.chaos ROUNDS [SEED [FIRST]]`, where FIRST is the number of the first round.

Each round strikes a random rank of a job at a random moment, and then runs the job again. It passes if the job ends
in time, says why, leaves nothing behind, and ends up with the very bits of an unbroken run. A fault that comes too
late to break the job proves nothing: its round is played again with an earlier one, and fails if that is late too.
"""

import os
import sys
import tempfile
from collections import Counter
from functools import cache
from pathlib import Path

from tests.chaos.rounds import Round, results, run_to_the_end


def main(rounds=100, seed=0, first=1):
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", PYTHONWARNINGS="ignore::FutureWarning")
    has_namespaces = os.geteuid() == 0
    if not has_namespaces:
        print("No round has two machines: network namespaces need root.")
    tally = Counter()
    slowest = {}
    with tempfile.TemporaryDirectory() as scratch:

        def new_folder():
            return Path(tempfile.mkdtemp(dir=scratch)).resolve()

        @cache
        def unbroken(place, n):
            run_to_the_end(place, n, folder := new_folder())
            return results(n, folder)

        for number in range(first, first + rounds):
            drawn = Round.draw(number - 1, seed, has_namespaces)
            print(f"round {number}: {drawn}: ", end="", flush=True)
            took = drawn.play(new_folder(), unbroken(drawn.place, drawn.n))
            if took is None:
                drawn = drawn.sooner()
                tally["played again with an earlier fault"] += 1
                print(f"came too late; again, at batch {drawn.batch}: ", end="", flush=True)
                took = drawn.play(new_folder(), unbroken(drawn.place, drawn.n))
            assert took is not None, "the fault did not break the job"
            print(f"ended in {took:.1f} s", flush=True)
            labels = drawn.launcher, drawn.place, drawn.nuisance, drawn.in_save and "in a save"
            tally.update(filter(None, labels))
            slowest[drawn.fault] = max(slowest.get(drawn.fault, 0), took)
    print(f"{rounds} of {rounds} rounds passed:", ", ".join(f"{label} {n}" for label, n in sorted(tally.items())))
    print("The slowest ends:", ", ".join(f"{fault} {seconds:.1f} s" for fault, seconds in slowest.items()))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
