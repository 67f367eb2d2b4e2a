"""Every public name has an example in its docstring, and those and the README's first snippet run on two ranks.

An example may use fastai's and our star imports, `learn`, `dls` and `make_learner()`. It starts in an empty folder.
"""

import ast
import inspect
import runpy
import textwrap
from contextlib import nullcontext

import pytest
from fastai.vision.all import *

import fastai_dist
from tests.harness import assert_close, job, values
from tests.learners import mlp, points
from tests.manual import pages

IMPORTS = "from fastai.vision.all import *\nfrom fastai_dist import *\n"
PUBLIC = {name: getattr(fastai_dist, name) for name in fastai_dist.__all__} | {
    f"Learner.{name}": method
    for name, method in vars(Learner).items()
    if not name.startswith("_") and callable(method) and getattr(method, "__module__", "").startswith("fastai_dist.")
}


def example_of(name):
    """The indented block after "Example:" in the name's own docstring."""
    found = re.search(r"^Example:\n((?: .*\n|\n)+)", inspect.cleandoc(PUBLIC[name].__doc__ or "") + "\n", re.MULTILINE)
    return textwrap.dedent(found[1]) if found else ""


def names_called(node):
    """By the code itself, and not in a function that it only defines."""
    if isinstance(node, ast.Call):
        yield ast.unparse(node.func).rpartition(".")[2]
    if not isinstance(node, ast.FunctionDef | ast.Lambda):
        for child in ast.iter_child_nodes(node):
            yield from names_called(child)


def make_learner(fold=0):
    items = [{"x": x, "y": y} for x, y in points(61)]
    datasets = Datasets(items, [[itemgetter("x")], [itemgetter("y")]], splits=RandomSplitter(seed=fold)(items))
    dls = datasets.dataloaders(bs=4, num_workers=0)
    return Learner(dls, mlp(), loss_func=CrossEntropyLossFlat(), metrics=accuracy)


def replace_downloads():
    """`untar_data` gives a small folder laid out as MNIST_SAMPLE, and pretrained weights are random ones."""

    def untar_data(url):
        print("downloading")
        folder = Path("mnist_sample").absolute()
        for part, count in (("train", 65), ("valid", 11)):
            for label in "37":
                (folder / part / label).mkdir(parents=True)
                for index in range(count):
                    pixels = np.random.randint(0, 30 * int(label), (28, 28), np.uint8)
                    Image.fromarray(pixels).save(folder / part / label / f"{index}.png")
        return folder

    sys.modules["fastai.vision.all"].untar_data = untar_data
    sys.modules["torchvision.models._api"].load_state_dict_from_url = lambda *args, **kwargs: resnet18().state_dict()


def run(source, name, rank, **names):
    """From a file, so that a traceback shows the name and the line."""
    file = Path(f"{name}.rank{rank}.py").absolute()
    file.write_text(source)
    return runpy.run_path(str(file), names, "__main__")


def test_the_methods_of_learner_are_found():
    assert {"Learner.distrib_ctx", "Learner.to_parallel"} <= PUBLIC.keys() and "Learner.fit" not in PUBLIC


def test_the_reference_has_every_public_name():
    reference = pages.prose(pages.ROOT / "docs" / "reference.md")
    assert [name for name in PUBLIC if f"`{name.replace('Learner.', 'learn.')}(" not in reference] == []


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_an_example_that_calls_it(name):
    called = set(names_called(ast.parse(example_of(name))))
    assert name.rpartition(".")[2] in called, f"Give {name} a docstring with an `Example:` block that calls it."


@pytest.mark.slow
def test_the_examples_run():
    examples = {name: example_of(name) for name in PUBLIC}

    def scenario(w):
        replace_downloads()
        root = Path.cwd()
        for name, example in examples.items():
            (root / name).mkdir(exist_ok=True)
            os.chdir(root / name)
            learn = make_learner()
            with w.fd.run_alone() if "parallel" in name.lower() else nullcontext():  # those are for one process
                run(IMPORTS + example, name, w.rank, learn=learn, dls=learn.dls, make_learner=make_learner)
            w.fd.process_state().barrier()

    outcomes = job(scenario, limit=200)
    values(outcomes)
    assert [outcome.err for outcome in outcomes] == ["", ""]


@pytest.mark.slow
def test_the_first_snippet_of_the_readme_runs():
    snippet = pages.examples(pages.README)[0].source

    def scenario(w):
        replace_downloads()
        names = run(snippet, "readme", w.rank)
        in_order = [int(label) for _, label in names["dls"].valid_ds]
        return names["predictions"], names["labels"].tolist(), in_order

    outcomes = job(scenario, imports=False, limit=200)
    first, second = values(outcomes)
    predictions, labels, in_order = first
    assert predictions.shape == (22, 2) and labels == in_order
    assert_close(second, first, 0)
    assert "".join(outcome.out for outcome in outcomes).count("downloading") == 1
    assert "2 ranks" in outcomes[0].out

    [alone] = job(scenario, 1, imports=False, limit=200)  # with no launcher, it starts its own worker
    assert values([alone])[0][1] == in_order and "2 ranks" in alone.out
