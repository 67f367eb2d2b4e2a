"""The manual's examples run, and print what it shows."""

import re
import shlex
import sys

import pytest

from tests.launchers.jobs import CLI, Jobs, write
from tests.manual.pages import FIRST_STEPS, NUMBER, PAGES, README, blocks, examples, run_examples

COMMANDS = {"python": [sys.executable], "fastai-dist": CLI}


def by_name(page):
    return page.name


@pytest.mark.parametrize("page", PAGES, ids=by_name)
def test_a_page_has_an_example_before_its_first_table_and_all_compile(page):
    text = page.read_text(encoding="utf-8")
    assert "```python" in text.partition("\n|")[0]
    for example in examples(page):
        compile(example.source, str(page), "exec")


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if page not in (README, FIRST_STEPS)], ids=by_name)
def test_the_examples_of_a_page_run(page):
    assert {outcome.err for outcome in run_examples(page)} == {""}


def visible_lines(output):
    """Return the lines as a terminal leaves them, after progress bars have been drawn over."""
    lines = (line.rpartition("\r")[2].strip() for line in output.split("\n"))
    return [line for line in lines if line]


def words_and_numbers(lines):
    """Split a transcript, leaving out the epochs' times, the folder of a path, and which rank exited first."""
    text = re.sub(r"\d\d:\d\d|\S*(?=/three/)|(?<=rank )\d(?= exited)", "", "\n".join(lines))
    return re.sub(NUMBER, "N", text).split(), [float(number) for number in re.findall(NUMBER, text)]


@pytest.mark.slow
def test_the_first_steps_print_what_the_page_shows(tmp_path):
    write(tmp_path / "train.py", examples(FIRST_STEPS)[0].source)
    transcripts = [text.splitlines() for language, _, text in blocks(FIRST_STEPS) if language == "console"]
    epochs = []
    with Jobs(tmp_path) as jobs:
        for command, *shown in transcripts:
            _, program, *arguments = shlex.split(command)
            ended = jobs.start(*COMMANDS[program], *arguments).ends(143 if "--preempt" in arguments else 0)
            printed = visible_lines(ended.out) + visible_lines(ended.err)
            words, numbers = words_and_numbers(printed)
            shown_words, shown_numbers = words_and_numbers(shown)
            assert words == shown_words
            assert numbers == pytest.approx(shown_numbers, abs=0.01)  # another CPU may round a few items otherwise
            epochs.append(words_and_numbers([line for line in printed if line[0].isdigit()])[1])
    one, two, stopped, resumed = epochs
    assert len(one) == 12 and two == pytest.approx(one, abs=1e-5) and stopped + resumed == two
