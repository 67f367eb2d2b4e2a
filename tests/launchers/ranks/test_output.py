"""The ranks' output: whole lines, labels, repeated warnings, and places that cannot be written to."""

import os
import re
import sys
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastai_dist.launchers.function.cell_output import CellOutput, encode
from fastai_dist.launchers.ranks import output
from fastai_dist.launchers.ranks.console import OTHER_RANKS
from fastai_dist.launchers.ranks.output import LineBuffer, OutputForwarder
from tests.launchers.jobs import CLI, write


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.text("ab\r\n", min_size=1, max_size=6).map(str.encode), max_size=8))
def test_lines_do_not_depend_on_how_the_stream_is_cut(pieces):
    buffer = LineBuffer()
    lines = b"".join(map(buffer.feed, [*pieces, b"\n"]))
    last_states = [re.search(rb"[^\r]*\r*\Z", line)[0] for line in b"".join(pieces).split(b"\n")]
    assert lines == b"\n".join(last_states) + b"\n"


def test_each_byte_of_a_long_line_is_searched_a_fixed_number_of_times(monkeypatch):
    pattern = output._DRAWN_OVER
    searched = []

    class Counting:
        def __getattr__(self, name):
            return lambda *args: (searched.append(len(args[-1])), getattr(pattern, name)(*args))[1]

    monkeypatch.setattr(output, "_DRAWN_OVER", Counting())
    buffer = LineBuffer()
    assert [buffer.feed(b"x" * 100) for _ in range(1000)] == [b""] * 1000
    assert buffer.feed(b"\n") == b"x" * 100_000 + b"\n" and 100_000 < sum(searched) < 300_000


def test_in_a_cell_another_ranks_line_starts_below_rank_0s_bar_and_splits_no_character(capsys, tmp_path):
    with closing(CellOutput(tmp_path)) as cell:
        cell.feed(encode("stdout", b"\r1% \xc3"))
        cell.feed_text("stdout", b"of rank 1\n")
        cell.feed(encode("stdout", b"lost")[:9] + encode("stdout", b"\xa9"))  # the first is cut by an interrupt
        cell.feed(encode("stdout", b" done\n"))
    assert capsys.readouterr().out == "\r1% \nof rank 1\né done\n"


def forward(log_dir, ranks=3):
    forwarder = OutputForwarder(log_dir, append=False)
    for rank in range(ranks):
        for descriptor, text in zip(forwarder.connect(rank), (f"\r1%\rout {rank}\nend", f"err {rank}\n")):
            os.write(descriptor, text.encode())
            os.close(descriptor)
    forwarder.start()
    forwarder.finish()


@pytest.mark.parametrize(
    ("mode", "errors"),
    [
        ("show", ["err 0", "err 1", "err 2"]),
        ("label", ["[rank 1] err 1", "[rank 2] err 2", "err 0"]),
        ("hide", ["err 0"]),
    ],
)
def test_other_ranks_are_shown_labelled_or_hidden_and_their_logs_stay_plain(capfd, monkeypatch, tmp_path, mode, errors):
    monkeypatch.setenv(OTHER_RANKS, mode)
    forward(tmp_path)
    out, err = capfd.readouterr()
    assert sorted(err.splitlines()) == errors
    expected = [line.replace("err", "out") for line in errors] + [line[:-5] + "end" for line in errors]
    assert sorted(out.splitlines()) == sorted(expected)
    assert sorted((tmp_path / "rank-2.log").read_text().splitlines()) == ["end", "err 2", "out 2"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_log_that_fills_up_or_cannot_be_opened_gets_one_line_and_the_output_goes_on(capfd, tmp_path):
    (tmp_path / "rank-0.log").symlink_to("/dev/full")
    (tmp_path / "rank-1.log").mkdir()
    forward(tmp_path)
    out, err = capfd.readouterr()
    assert len(out.splitlines()) == 6 and len(err.splitlines()) == 5
    assert "rank-0.log (No space left on device)" in err and "rank-1.log (Is a directory)" in err


def test_an_unwritable_log_or_a_bad_setting_is_refused_before_the_start(jobs, tmp_path):
    script = write(tmp_path / "a.py", "print('ran')")
    (tmp_path / "logs/rank-1.log").mkdir(parents=True)
    job = jobs.launch("--log-dir", "logs", script).ends(2)
    assert job.err == "fastai-dist: Cannot write to logs/rank-1.log: Is a directory. Change --log-dir.\n"
    job = jobs.launch(script, env={OTHER_RANKS: "quiet"}).ends(2)
    assert job.err.count("\n") == 1 and "one of show, label, hide" in job.err


@pytest.mark.slow
@pytest.mark.parametrize(("redirection", "lines"), [(">&-", 1), ("<&- >&- 2>&-", 0), ("| true", 1)])
def test_a_job_runs_without_a_stdout(jobs, tmp_path, redirection, lines):
    write(tmp_path / "a.py", "import os\nprint('a\\n' * 100_000)\nopen('ran-' + os.environ['RANK'], 'w').close()")
    job = jobs.start("bash", "-o", "pipefail", "-c", f'"$@" launch a.py {redirection}', "bash", *CLI).ends()
    assert len(list(tmp_path.glob("ran-*"))) == 2
    assert job.err.count("\n") == job.err.count("standard output") == lines


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["label", "hide"])
def test_an_identical_warning_is_shown_once_also_when_a_hidden_rank_is_first(jobs, tmp_path, mode):
    source = """
        import os, time, warnings
        rank = os.environ["RANK"]
        while rank != "2" and not os.path.exists("warned"):
            time.sleep(0.02)
        warnings.warn("the same\\non two lines")
        warnings.warn(f"only on {rank}")
        open("warned", "w").close()
    """
    job = jobs.launch("-n", 3, "--other-ranks", mode, write(tmp_path / "a.py", source)).ends()
    shown = sorted(re.findall(r"^(\[rank \d\] )?\S+ UserWarning: (.*)", job.err, re.MULTILINE))
    labelled = [("[rank 1] ", "only on 1"), ("[rank 2] ", "only on 2"), ("[rank 2] ", "the same")]
    assert shown == [("", "only on 0"), *(labelled if mode == "label" else [("", "the same")])]
