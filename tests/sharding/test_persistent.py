"""A model that is built on the meta device trains as an ordinary one does, and stays sharded."""

from contextlib import nullcontext

import pytest
from fastai.vision.all import *
from safetensors.torch import save_file

from tests.harness import assert_close, job, oracle, ranks, same_as_one, values
from tests.learners import at, learner, throw


class Net(Module):
    """Has a tied weight, a scalar, batch norm, a layer with fewer rows than ranks, and tensors that no file has."""

    def __init__(self):
        self.body = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 7, bias=False))
        self.body[4].weight = self.body[2].weight
        self.head = nn.Sequential(nn.Tanh(), LinBnDrop(7, 2, act=nn.Tanh()), nn.Linear(2, 3))
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.register_buffer("table", torch.arange(5).div(3).cos(), persistent=False)
        self.offsets = [torch.tensor([0.1, 0.2, 0.3])]

    def forward(self, x):
        return self.head(self.body(x * self.table)) * self.scale + self.offsets[0].to(x.device)


def stored_weights():
    torch.manual_seed(7)
    return Net().state_dict()


def net_learner(w, **kwargs):
    """The oracle builds and loads the model in the ordinary way. The ranks are to be given `weights`."""
    with nullcontext() if w.is_oracle else torch.device("meta"):
        model = Net()
    if w.is_oracle:
        model.load_state_dict(stored_weights())
    splitter = lambda model: [params(model.body), [*params(model.head), model.scale]]
    return learner(w, **{"train": 31, "model": lambda: model, "splitter": splitter, "wd": 0.1, **kwargs})


def weights_of(w, learn):
    with nullcontext() if w.is_oracle else learn.unsharded():
        return deepcopy(learn.model.state_dict())


def is_sharded(learn):
    return all(hasattr(param, "placements") for param in learn.model.parameters() if param.ndim)


@pytest.fixture
def folder(tmp_path):
    """Has the weights as Hugging Face stores them: in several files with an index, and a tied weight once."""
    weights = stored_weights()
    del weights["body.4.weight"]
    files = {name: f"model-0000{1 + name.startswith('head')}-of-00002.safetensors" for name in weights}
    for file in set(files.values()):
        save_file({name: weights[name] for name in weights if files[name] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return tmp_path


def forbid_gathering_everything(w):
    if not w.is_oracle:
        from fastai_dist.sharding.fsdp import ShardedModel

        ShardedModel._unshard = lambda *_, **__: pytest.fail("every rank gathered the whole state")


def whole_story(folder, w):
    forbid_gathering_everything(w)
    learn = net_learner(w)
    learn.freeze()  # the optimizer is made while the model is on meta
    seen = []
    with w.ctx(learn, shard="model", weights=folder):
        seen.append(learn.validate())
        learn.fine_tune(2, 0.02, cbs=SaveModelCallback(with_opt=True, fname="best"))
        assert w.size == 1 or is_sharded(learn)
        seen += [weights_of(w, learn), learn.get_preds()]
        learn.save("middle")
        learn.lr_find(num_it=6, suggest_funcs=None, show_plot=False)
        seen.append(weights_of(w, learn))
        learn.fit(1)
        learn.load("middle")
    assert w.size == 1 or is_sharded(learn)
    with w.ctx(learn, shard="model"):
        learn.fit(1)
    saved = torch.load("models/middle.pth", "cpu", weights_only=False)
    assert saved["model"]["body.4.weight"].data_ptr() == saved["model"]["body.2.weight"].data_ptr() or w.device != "cpu"
    assert {type(tensor) for tensor in saved["model"].values()} == {Tensor}
    return seen, weights_of(w, learn), saved["model"], [dict(sorted(held.items())) for held in saved["opt"]["state"]]


@pytest.mark.slow
def test_it_is_loaded_tuned_saved_and_loaded_again_without_being_gathered(folder):
    same_as_one(partial(whole_story, folder), 3)


@pytest.mark.slow
def test_the_same_script_runs_in_a_plain_process(folder):
    assert_close(ranks(partial(whole_story, folder), 1)[0], oracle(partial(whole_story, folder)))


@pytest.mark.slow
@pytest.mark.gpu(cards=2)
def test_the_same_script_runs_on_gpus(folder):
    same_as_one(partial(whole_story, folder), 2, gpus=True)


@pytest.mark.slow
def test_any_optimizer_is_saved_and_loaded_in_parts_and_a_callback_may_bring_the_weights(folder):
    def scenario(w):
        forbid_gathering_everything(w)
        results = []
        for opt_func in (ranger, partial(OptimWrapper, opt=torch.optim.AdamW)):
            learn = net_learner(w, opt_func=opt_func)
            if not w.is_oracle:
                learn.add_cb(w.fd.DistributedTrainer(shard="model", weights=folder))
            learn.fit(1)
            learn.save("first")
            learn.lr_find(num_it=6, suggest_funcs=None, show_plot=False)
            learn.fit(1)
            results.append(weights_of(w, learn))
            learn.load("first").fit(1)
            results.append(weights_of(w, learn))
        return results

    same_as_one(scenario, 2, machines=2)


@pytest.mark.slow
def test_a_checkpoint_resumes_on_another_number_of_ranks(folder):
    def script(stop, w):
        learn = net_learner(w, bs=6, train=35)
        cbs = [] if w.is_oracle else [w.fd.CheckpointCallback("checkpoints", 4)]
        cbs.append(at("before_batch", throw(SystemExit(0)), lambda learn: learn.train_iter == stop))
        with w.ctx(learn, shard="model", weights=folder, split_batches=True):
            learn.fit_one_cycle(2, cbs=cbs)
        assert w.is_oracle or is_sharded(learn)
        return weights_of(w, learn)

    ranks(partial(script, 9), 2, folder=folder)
    outcomes = job(partial(script, None), 3, folder=folder)
    assert "after step 8" in outcomes[0].out
    assert_close(values(outcomes)[2], oracle(partial(script, None)))


@pytest.mark.slow
def test_without_weights_any_number_of_ranks_start_from_the_same_values():
    def scenario(w):
        learn = net_learner(w)
        with learn.distrib_ctx(shard="model", split_batches=True):
            first = weights_of(w, learn)
            learn.fit(1)
        return first, weights_of(w, learn)

    alone = ranks(scenario, 1)[0]
    assert_close(ranks(scenario, 3), [alone] * 3)
    assert alone[0]["body.0.weight"].unique().numel() == 35


@pytest.mark.slow
def test_it_survives_an_exception_and_is_exported_after_the_context(folder, tmp_path):
    def scenario(w):
        forbid_gathering_everything(w)
        items = [(torch.arange(5.0) / (1 + index), tensor(index % 3)) for index in range(20)]
        sets = Datasets(items, [ItemGetter(0), ItemGetter(1)], splits=[range(16), range(16, 20)])
        learn = net_learner(w, dls=lambda: sets.dataloaders(bs=w.bs(4), num_workers=0), opt_func=SGD)
        hook = learn.model.body[2].register_forward_hook(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError), w.ctx(learn, shard="model", weights=folder):
            learn.fit(1)
        hook.remove()
        set_seed(1)
        with w.ctx(learn, shard="model"):
            learn.fit(1)
        learn.export()
        exported = load_learner("export.pkl").model
        if not w.is_oracle:
            with pytest.raises(RuntimeError, match="still sharded.*distrib_ctx"):
                learn.fit(1)
            with learn.unsharded(), pytest.raises(RuntimeError, match="cannot train inside"):
                learn.fit(1)
        with nullcontext() if w.is_oracle else learn.unsharded():
            predictions = learn.get_preds() if w.on(0) else None
        predictions = predictions if w.is_oracle else w.fd.gather_objects(predictions)[0]
        return type(exported).__name__, exported.state_dict(), predictions, learn.get_preds()

    same_as_one(scenario, 2, machines=1)


@pytest.mark.slow
def test_a_file_that_one_rank_lacks_or_has_otherwise_stops_all_and_changes_nothing(folder):
    def scenario(w):
        learn = net_learner(w)
        other = {name: tensor + 1 for name, tensor in stored_weights().items()}
        for own, message in (("absent", "there is no absent"), (other, "Ranks 0 and 1 have read different weights")):
            with pytest.raises((RuntimeError, FileNotFoundError), match=message):
                learn.to_distributed(shard="model", weights=own if w.rank else folder)
        with pytest.raises(RuntimeError, match="on the meta device"):
            learn.load("anything")
        return weights_of(w, learn.to_distributed(shard="model", weights=folder))

    assert_close(ranks(scenario)[1], stored_weights(), 0)


@pytest.mark.slow
def test_a_hugging_face_model_has_its_rotary_tables_its_tied_head_and_its_own_initialisation(tmp_path):
    def scenario(w):
        from transformers import LlamaConfig, LlamaForCausalLM

        sizes = dict(vocab_size=101, hidden_size=32, intermediate_size=20, num_hidden_layers=2, num_attention_heads=2)
        config = LlamaConfig(**sizes, tie_word_embeddings=True, initializer_range=0.3)
        set_seed(0)
        ordinary = LlamaForCausalLM(config)
        if w.rank == 0:
            ordinary.save_pretrained(tmp_path, max_shard_size="20KB")
        tokens = torch.arange(12).view(2, 6)
        for weights in (tmp_path, None):
            with torch.device("meta"):
                llama = LlamaForCausalLM(config)
            learn = learner(w, model=partial(nn.Sequential, llama))
            with learn.distrib_ctx(shard="model", weights=weights), learn.unsharded():
                assert llama.lm_head.weight is llama.model.embed_tokens.weight
                assert_close(dict(llama.named_buffers()), dict(ordinary.named_buffers()), 0)
                if weights:
                    assert_close(llama(tokens).logits, ordinary(tokens).logits)
                else:
                    assert 0.25 < llama.model.layers[1].self_attn.q_proj.weight.std() < 0.35

    ranks(scenario)


@pytest.mark.neighbours
def test_lora_starts_from_the_stored_model_and_trains_only_its_adapter(tmp_path):
    def scenario(w):
        import peft
        from transformers import GPT2Config, GPT2LMHeadModel

        class Last(Module):
            def __init__(self, gpt, **lora):
                config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, **lora)
                self.gpt = peft.get_peft_model(gpt, config)

            def forward(self, x):
                return self.gpt((x > 0).long(), use_cache=False).logits[:, -1, :3]

        def on_meta(**lora):
            with torch.device("meta"):
                return Last(GPT2LMHeadModel(config), **lora)

        config = GPT2Config(vocab_size=41, n_embd=16, n_layer=2, n_head=2, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
        set_seed(0)
        stored = GPT2LMHeadModel(config)
        if w.rank == 0:
            stored.save_pretrained(tmp_path)
        ordinary = learner(w, model=lambda: Last(stored, modules_to_save=["ln_f"]), opt_func=SGD)
        learn = learner(w, model=partial(on_meta, modules_to_save=["ln_f"]), opt_func=SGD)
        with warnings.catch_warnings(record=True) as caught:
            learn.to_distributed(shard="model", weights=tmp_path)
        assert not [warning for warning in caught if "lora" in str(warning.message)]
        assert_close(learn.get_preds(), ordinary.to_distributed().get_preds())
        ordinary.model.load_state_dict(weights_of(w, learn))
        for each in (learn, ordinary):
            set_seed(1)
            each.fit(1, 0.5)
        trained = weights_of(w, learn)
        assert_close(trained, ordinary.model.state_dict())
        assert all(tensor.any() for name, tensor in trained.items() if "lora_B" in name)

        with torch.device("meta"):
            bare = GPT2LMHeadModel(config)
        for model in (Last(bare), on_meta(use_dora=True)):
            with pytest.raises(RuntimeError, match="Missing: .*lora_.*Call get_peft_model inside"):
                learner(w, model=lambda model=model: model).to_distributed(shard="model", weights=tmp_path)

    ranks(scenario, 3, limit=200)
