"""What `weights=` accepts and refuses, and the values that a model built on the meta device gets without it."""

import codecs
import zipfile

import pytest
from fastai.vision.all import *
from safetensors.torch import save_file
from torch.nn.init import orthogonal_

import fastai_dist  # noqa: F401 - it records what is built on meta
from tests.harness import assert_close
from tests.learners import loaders, mlp

pytestmark = pytest.mark.filterwarnings("error::UserWarning:fastai_dist")


def on_meta(make):
    with torch.device("meta"):
        return make()


def filled(model, weights=None):
    with Learner(loaders(4), model, CrossEntropyLossFlat()).distrib_ctx(shard="model", weights=weights):
        return model


@pytest.fixture
def state():
    return mlp(norm=True).state_dict()


def load(weights):
    return filled(on_meta(partial(mlp, norm=True)), weights).state_dict()


def write_with_index(state, folder):
    files = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(state)}
    for file in set(files.values()):
        save_file({name: state[name] for name in state if files[name] == file}, folder / file)
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": files}, indent=1))
    return index


def test_every_kind_of_file_gives_the_same_weights(state, tmp_path):
    learn = Learner(loaders(4, train=8), mlp(norm=True), CrossEntropyLossFlat(), path=tmp_path)
    learn.fit_one_cycle(1)
    learn.model.load_state_dict(state)
    save_file(state, tmp_path / "blob")
    torch.save(state, tmp_path / "pytorch_model.bin")
    torch.save({"state_dict": state, "epoch": 3}, tmp_path / "old.ckpt", _use_new_zipfile_serialization=False)
    for weights in (state, str(tmp_path / "blob"), tmp_path, tmp_path / "old.ckpt", learn.save("with an optimizer")):
        assert_close(load(weights), state, 0)
    with zipfile.ZipFile(tmp_path / "pytorch_model.bin") as old:
        with zipfile.ZipFile(tmp_path / "zipped anew.pth", "w", zipfile.ZIP_DEFLATED) as new:
            for name in old.namelist():
                new.writestr(name, old.read(name))
    assert_close(load(tmp_path / "zipped anew.pth"), state, 0)
    assert_close(load({name: value.double() for name, value in state.items()}), state, 0)


def test_a_folder_is_read_as_editors_and_other_systems_leave_it(state, tmp_path):
    index = write_with_index(state, tmp_path)
    text = index.read_text()
    (tmp_path / "._part-0.safetensors").write_bytes(b"\0\5\26\7 a resource fork")
    for content in (codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(), text.encode("utf-16")):
        index.write_bytes(content)
        assert_close(load(tmp_path), state, 0)
    index.unlink()
    assert_close(load(tmp_path), state, 0)


@pytest.mark.parametrize("name", ["model.safetensors", "model.pth"])
def test_a_bad_file_is_named_with_the_cause(state, tmp_path, name):
    file = tmp_path / name
    (torch.save if name.endswith("pth") else save_file)(state, file)
    for content, message in (
        (file.read_bytes()[:-40], "is cut short"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 1234\n", "is a Git LFS pointer"),
        (b"<!DOCTYPE html><html>Sign in</html>", "is cut short, damaged, or no"),
        (b"", "is empty"),
    ):
        file.write_bytes(content)
        with pytest.raises(RuntimeError, match=f"{name} {message}"):
            load(file)


def test_a_bad_folder_or_a_pickled_model_is_named_with_the_cause(state, tmp_path):
    with pytest.raises(FileNotFoundError, match="no distilbert/distilgpt2.*snapshot_download"):
        load("distilbert/distilgpt2")
    with pytest.raises(FileNotFoundError, match="has no .safetensors file"):
        load(tmp_path)
    with pytest.raises(TypeError, match="a path or a state dict"):
        load(mlp())
    torch.save(mlp(), tmp_path / "model.pth")
    with pytest.raises(RuntimeError, match=r"state_dict\(\) and not the model"):
        load(tmp_path / "model.pth")
    index = write_with_index(state, tmp_path)
    (tmp_path / "part-1.safetensors").rename(tmp_path / "elsewhere")
    with pytest.raises(FileNotFoundError, match="lists part-1.safetensors"):
        load(tmp_path)
    index.write_text(index.read_text()[:30])
    with pytest.raises(RuntimeError, match="not an index"):
        load(tmp_path)
    index.unlink()
    save_file(state, tmp_path / "copy.safetensors")
    with pytest.raises(RuntimeError, match="several files"):
        load(tmp_path)


def test_a_prefix_on_either_side_is_found_unless_it_is_ambiguous(state):
    wrap = lambda *names: on_meta(lambda: nn.ModuleDict({name: mlp(norm=True) for name in names}))
    prefixed = {f"module._orig_mod.{name}": value for name, value in state.items()}
    assert_close(load(prefixed), state, 0)
    for weights in (state, prefixed):
        assert_close(filled(wrap("net"), weights).net.state_dict(), state, 0)
    with pytest.raises(RuntimeError, match="more than one way: 0.weight to a.0.weight, or 0.weight to b.0.weight"):
        filled(wrap("a", "b"), state)


def test_keys_that_do_not_fit_are_named(state):
    state["3.kernel"] = state.pop("3.weight")
    state["0.weight"] = state["0.weight"].T
    message = r"Missing: 3.weight\. Of another shape: 0.weight is \(5, 8\) and the model's is \(8, 5\)\. Not used: 3.k"
    with pytest.raises(RuntimeError, match=message):
        load(state)
    tied = on_meta(lambda: nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)))
    tied[1].weight = tied[0].weight
    with pytest.raises(RuntimeError, match="0.weight and 1.weight differ"):
        filled(tied, nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).state_dict())


def test_a_new_head_keeps_its_values_and_an_ordinary_model_is_loaded_too(state):
    head = nn.Linear(8, 2)
    expected = {**{k: v for k, v in state.items() if k[0] != "3"}, **deepcopy(head.state_dict(prefix="4."))}
    with pytest.warns(UserWarning) as caught:
        model = filled(nn.Sequential(*on_meta(partial(mlp, norm=True))[:3], nn.Identity(), head), state)
    assert_close(model.state_dict(), expected, 0)
    texts = " ".join(str(warning.message) for warning in caught)
    assert "does not have 4.weight, 4.bias" in texts and "no use for 3.weight, 3.bias" in texts
    assert_close(filled(mlp(norm=True), state).state_dict(), state, 0)


def test_a_head_of_another_size_may_take_the_name_of_the_stored_one(state):
    model = on_meta(partial(mlp, norm=True))
    model[3] = nn.Linear(8, 2)
    expected = {**state, **deepcopy(model[3].state_dict(prefix="3."))}
    with pytest.warns(UserWarning, match="3.weight, 3.bias"):
        assert_close(filled(model, state).state_dict(), expected, 0)
    with pytest.raises(RuntimeError, match="Of another shape: 3.weight"):
        filled(model, state)


@pytest.mark.slow
def test_keys_that_transformers_renames_are_found(tmp_path):
    from transformers import ViTConfig, ViTForImageClassification

    config = ViTConfig(hidden_size=8, num_hidden_layers=2, num_attention_heads=2, intermediate_size=8, image_size=16)
    ordinary = ViTForImageClassification(config)
    ordinary.save_pretrained(tmp_path)
    for weights in (tmp_path, ordinary.state_dict()):
        model = filled(on_meta(lambda: nn.Sequential(ViTForImageClassification(config))), weights)
        assert_close(model[0].state_dict(), ordinary.state_dict(), 0)


class Custom(nn.Module):
    """Sets its tensors in the ways that constructors do."""

    def __init__(self):
        super().__init__()
        self.wide = nn.Linear(100, 100)
        self.other = nn.Linear(100, 100)
        self.square = nn.Parameter(torch.empty(6, 6))
        self.clones = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4), 2, enable_nested_tensor=False)
        self.rnn = nn.LSTM(2, 2)
        nn.init.trunc_normal_(self.wide.weight, std=3.0, a=-1.0, b=1.0)
        nn.init.orthogonal_(self.square)
        self.wide.bias.data.zero_()
        self.wide.bias.data[1::2] = 2
        steps = torch.arange(4.0)
        table = torch.zeros(4, 2)
        table[:, 0] = steps.sin()
        steps += 10  # after the table has read it
        self.register_buffer("table", table.T.unsqueeze(0), persistent=False)
        self.register_buffer("mask", torch.ones(3, 3).tril().bool(), persistent=False)
        self.register_buffer("steps", torch.cat([steps, torch.tensor([1.5])]).to(table.device, torch.half))


def test_without_weights_the_values_are_those_of_the_constructor():
    set_seed(0)
    model, second, ordinary = filled(on_meta(Custom)), filled(on_meta(Custom)), Custom()
    assert_close(dict(model.named_buffers()), dict(ordinary.named_buffers()), 0)
    assert_close(model.wide.bias, ordinary.wide.bias, 0)
    assert_close(model.square @ model.square.T, torch.eye(6))
    assert_close(*(layer.state_dict() for layer in model.clones.layers), 0)
    for name in ("wide", "other"):
        got, expected = (net.get_submodule(name).weight for net in (model, ordinary))
        assert_close([got.std(), got.abs().max()], [expected.std(), expected.abs().max()], 0.01)
    assert not torch.equal(model.other.weight, second.other.weight)
    assert not torch.equal(model.other.weight[0], model.other.bias)
    assert model.rnn(torch.ones(1, 2))[0].isfinite().all()
    set_seed(0)
    assert_close(filled(on_meta(Custom)).state_dict(), model.state_dict(), 0)


def test_what_was_not_recorded_is_reset_with_a_warning_or_refused():
    unrecorded = nn.Sequential(nn.Linear(100, 100, device="meta"), nn.BatchNorm1d(3, device="meta"))
    with pytest.warns(UserWarning, match=r"0.weight.* from reset_parameters\(\)"):
        filled(unrecorded)
    assert 0.09 < unrecorded[0].weight.max() <= 0.1
    assert_close(unrecorded[1].state_dict(), nn.BatchNorm1d(3).state_dict(), 0)
    late = on_meta(mlp)
    nn.init.zeros_(late[0].weight)
    with pytest.raises(RuntimeError, match="What was done to 0.weight after"):
        filled(late)
    with pytest.raises(RuntimeError, match="Nothing gives a value to 0. "):
        filled(on_meta(lambda: nn.ParameterList([torch.empty(3)])))
    with pytest.raises(RuntimeError, match="Nothing gives a value to table"):
        filled(on_meta(Custom).double(), Custom().state_dict())


@pytest.mark.parametrize(
    "initialise",
    [
        lambda weight: nn.init.trunc_normal_(weight),
        orthogonal_,
        lambda weight: nn.init.sparse_(weight[:4], 0.5),
        lambda weight: weight.data.mul_(0.1),
        lambda weight: nn.init.trunc_normal_(weight.data),
    ],
)
def test_an_initialiser_works_inside_the_block_and_is_refused_after_it(initialise):
    def build():
        model = mlp()
        initialise(model[0].weight)
        return model

    set_seed(0)
    default = filled(on_meta(mlp))
    set_seed(0)
    assert not torch.equal(filled(on_meta(build))[0].weight, default[0].weight)
    late = on_meta(mlp)
    initialise(late[0].weight)
    with pytest.raises(RuntimeError, match="What was done to 0.weight after"):
        filled(late)


def test_a_random_buffer_that_the_file_lacks_is_named(state):
    def with_noise():
        model = mlp(norm=True)
        model.register_buffer("noise", torch.randn(3), persistent=False)
        return model

    with pytest.warns(UserWarning, match="noise are random"):
        filled(on_meta(with_noise), state)


def test_releasing_pages_loses_no_values(tmp_path):
    from fastai_dist.sharding.allocator import release_pages

    values = torch.arange(100_000.0)
    torch.save(values, tmp_path / "values.pth")
    for held in (torch.load(tmp_path / "values.pth", mmap=True), values.clone()):
        release_pages(held)
        assert torch.equal(held, values)
