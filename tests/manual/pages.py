"""Reading the manual's pages, and running their examples.

A page's Python blocks run in order and share their variables. They may use the imports and functions of the script in
docs/first-steps.md. A `text` block is what the Python block before it prints on rank 0, but for its numbers. A block
that begins with a comment "# Needs ..." is only compiled, unless it needs a package that `make test-neighbours` has.
"""

import ast
import re
from dataclasses import dataclass
from pathlib import Path

from fastai.data.external import URLs

from tests.harness import job, values

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
FIRST_STEPS = ROOT / "docs" / "first-steps.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
NUMBER = r"-?\d+(?:,\d{3})*(?:\.\d+)?(?:e-?\d+)?"


@dataclass
class Example:
    """A Python block. Its `source` begins with blank lines, so that a traceback gives the line of the page."""

    source: str
    output: str = ""

    @property
    def needs(self):
        found = re.match(r"\s*# Needs (.*)", self.source)
        return found[1] if found else ""


def blocks(page):
    """Yield the language, the first line's number and the text of each fenced block."""
    text = page.read_text(encoding="utf-8")
    for found in re.finditer(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        yield found[1], text.count("\n", 0, found.start(2)), found[2]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def examples(page):
    found = []
    for language, line, text in blocks(page):
        if language == "python":
            found.append(Example("\n" * line + text))
        elif language == "text":
            found[-1].output += text
    return found


def shared_definitions():
    """Return the imports and functions of the first script."""
    statements = ast.parse(examples(FIRST_STEPS)[0].source).body
    return "\n".join(ast.unparse(s) for s in statements if isinstance(s, ast.Import | ast.ImportFrom | ast.FunctionDef))


def without_numbers(text):
    return " ".join(re.sub(NUMBER, "N", text).split())


def run_examples(page, with_packages=False):
    """Run a page's examples as one script, and check that they warn of nothing and print what the page shows.

    Two ranks run them. A page about `nprocs` gets one process instead, and starts the other itself.
    """
    chosen = [e for e in examples(page) if not e.needs or (with_packages and e.needs.startswith("the package"))]
    sources = [shared_definitions(), *(example.source for example in chosen)]
    name = str(page)

    def scenario(w):
        URLs.LOCAL_PATH = Path.cwd()  # the harness imported fastai in another folder, which `launch` would warn of
        variables = {"__name__": "__main__"}
        for source in sources:
            exec(compile(source, name, "exec"), variables)

    ranks = 1 if any("nprocs=" in source for source in sources) else 2
    env = {"PYTHONWARNINGS": "ignore:`torch.jit.script`"}  # a worker's import of fastai warns of it
    outcomes = job(scenario, ranks, imports=False, limit=200, env=env)
    values(outcomes)
    for example in chosen:
        assert without_numbers(example.output) in without_numbers(outcomes[0].out), outcomes[0].out
    return outcomes
