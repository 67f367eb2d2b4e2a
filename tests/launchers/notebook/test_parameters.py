"""`-p NAME VALUE` is read by the type of the notebook's own value."""

from pathlib import Path

import pytest

from fastai_dist.errors import DistributedError
from fastai_dist.launchers.notebook.parameters import assignments

CELL = """
%matplotlib inline
from math import pi
debug = False
n = 1  # epochs
resume: bool = None
size, shuffle = 3, True
name = (
    "a"
)
title = "run %d" % n
note = None
layers = [200, 100]
betas = (0.9, 0.99)
widths = [8] * n
small = n < 5
folder = "a".upper()
if small:
    rate = 0.1
else:
    never = True
print(dict(colour=1))
"""


def given(name, text):
    variables = {}
    exec(CELL.replace("%matplotlib inline", "") + assignments(Path("a.ipynb"), [CELL], [[name, text]]), variables)
    return variables[name]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        *[("debug", text, False) for text in ("false", "FALSE", "False", "no", "off")],
        *[("debug", text, True) for text in ("true", "Yes", "on")],
        ("debug", "0", 0),
        ("debug", "None", None),
        ("resume", "false", False),
        ("shuffle", "false", False),
        ("size", "-1e-3", -0.001),
        ("name", "false", "false"),
        ("name", "1.10", "1.10"),
        ("title", "7", "7"),
        ("note", "false", "false"),
        ("note", "True", True),
        ("pi", "3", 3),
        ("small", "false", False),
        ("folder", "1.10", "1.10"),
        ("folder", "off", "off"),
        ("folder", "')\nraise SystemExit #", "')\nraise SystemExit #"),
        ("rate", "1e-2", 0.01),
        ("never", "1", 1),
        *[(name, text, [10, 5]) for name in ("layers", "widths") for text in ("[10,5]", " [10, 5]", "10,5")],
        ("layers", "[]", []),
        ("layers", "7", 7),
        ("betas", "0.5,0.6", (0.5, 0.6)),
        ("note", '{"a": [true, null]}', {"a": [True, None]}),
        ("note", "10,5", "10,5"),
        ("note", "[draft] run", "[draft] run"),
        ("note", "[exit()]", "[exit()]"),
        ("name", "[10,5]", "[10,5]"),
        ("folder", "[10,5]", "[10,5]"),
    ],
)
def test_a_value_is_read_by_its_default(name, text, expected):
    value = given(name, text)
    assert value == expected and type(value) is type(expected)


@pytest.mark.parametrize("name", ["epochs", "colour", "print", "a", "n = 2; m"])
def test_a_word_that_the_cell_only_mentions_is_refused(name):
    with pytest.raises(DistributedError, match="sets no such variable. It sets: .*debug"):
        given(name, "1")


def test_a_bool_refuses_other_words():
    with pytest.raises(DistributedError, match="is a bool. Give true or false"):
        given("debug", "flase")


@pytest.mark.parametrize(
    "text", ["[a,b]", "a,b", "[10, 5", "[1e999]", "[exit()]", "[" * 500], ids=lambda text: text[:9]
)
def test_a_list_refuses_what_only_looks_like_one(text):
    with pytest.raises(DistributedError, match="is a list. Write it as in Python"):
        given("layers", text)
    with pytest.raises(ValueError, match="is a list"):
        given("widths", text)


def test_a_cell_that_is_not_python_is_refused():
    with pytest.raises(DistributedError, match="not valid Python"):
        assignments(Path("a.ipynb"), ["n = ("], [["n", "1"]])
    with pytest.raises(ValueError, match="is a bool. Give true or false"):
        given("small", "flase")
