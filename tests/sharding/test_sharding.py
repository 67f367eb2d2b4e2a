"""Sharded training gives the answer of one process, and leaves an ordinary Learner."""

import shutil

import pytest
from fastai.vision.all import *
from fastai.vision.gan import GANLearner

from tests.harness import assert_close, job, oracle, ranks, same_as_one, values
from tests.learners import Note, at, fitted, halves, learner, loaders, report, throw


@pytest.fixture(params=["optimizer", "model"])
def shard(request):
    return request.param


def tied():
    """Has a tied weight, batch norm, and a layer with fewer rows than there are ranks.

    A bias ahead of batch norm has next to no gradient, and Adam would turn its rounding into steps.
    """
    layers = [nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 7, bias=False), nn.Tanh()]
    model = nn.Sequential(*layers, LinBnDrop(7, 2, act=nn.Tanh(), lin_first=False), nn.Linear(2, 3))
    model[4].weight = model[2].weight
    return model


def sharded_learner(w, **kwargs):
    return learner(w, **{"train": 55, "model": tied, "splitter": halves, "wd": 0.1, **kwargs})


def optimizer_state(learn):
    state = learn.opt.state_dict()
    states = (
        [held for _, held in sorted(state["state"].items())] if isinstance(state["state"], dict) else state["state"]
    )
    return [dict(sorted(held.items())) for held in states], state.get("slow_weights")


def test_fine_tune_with_clipping_accumulation_metrics_and_predictions(n, shard):
    def scenario(w):
        learn = sharded_learner(w, metrics=[accuracy, F1Score(average="macro")])
        with w.ctx(learn, shard=shard):
            learn.fine_tune(2, 0.02, cbs=[GradientAccumulation(w.bs(8)), GradientClip(0.2), FetchPredsCallback()])
            return deepcopy(report(learn)), optimizer_state(learn), learn.get_preds(with_loss=True), learn.validate()

    same_as_one(scenario, n)


def test_bfloat16_gives_what_it_gives_unsharded(shard):
    def scenario(w):
        def in_bfloat16(options):
            learn, types = sharded_learner(w, opt_func=SGD).to_fp16(), set()
            on_cpu = lambda learn: vars(learn.mixed_precision).update(autocast=torch.autocast("cpu", torch.bfloat16))
            learn.model[0].register_forward_hook(lambda _, __, out: types.add(str(out.dtype)))
            return fitted(w, learn, 1, options, cbs=at("before_fit", on_cpu, order=11)), list(types)

        return in_bfloat16({"shard": shard}), in_bfloat16({})

    sharded, whole = ranks(scenario)[1]
    assert_close(sharded, whole)
    assert sharded[1] == ["torch.bfloat16"]


@pytest.mark.slow
def test_any_optimizer(shard):
    def scenario(w):
        results = []
        for opt_func in (
            partial(SGD, mom=0.9),
            RAdam,
            Lamb,
            Larc,
            ranger,
            partial(OptimWrapper, opt=torch.optim.AdamW),
        ):
            learn = sharded_learner(w, opt_func=opt_func)
            fitted(w, learn, 1, {"shard": shard})
            results.append((fitted(w, learn, 2, {"shard": shard}), optimizer_state(learn)))
        return results

    same_as_one(scenario, 3)


@pytest.mark.parametrize("machines", [1, 2])
def test_lr_find_save_model_callback_unfreezing_and_cancels(shard, machines):
    def scenario(w):
        learn = sharded_learner(w, opt_func=partial(SGD, mom=0.9))
        learn.freeze()
        cbs = [
            SaveModelCallback(with_opt=True),
            at("after_batch", Learner.unfreeze, lambda learn: learn.train_iter == 2),
            at("before_batch", throw(CancelBatchException()), lambda learn: learn.train_iter == 3 and w.on(1), 70),
            at("after_batch", throw(CancelTrainException()), lambda learn: learn.train_iter == 9 and w.on(0), 70),
        ]
        cbs[1].run_valid = cbs[2].run_valid = cbs[3].run_valid = False
        with w.ctx(learn, shard=shard):
            found = learn.lr_find(num_it=30, end_lr=1, show_plot=False)
            learn.fit(3, cbs=cbs)
        result = report(learn)
        del result["weights"]["6.0.num_batches_tracked"]
        return found.valley, result

    same_as_one(scenario, 2, machines=machines)


@pytest.mark.parametrize("machines", [1, 2])
def test_files_are_ordinary_and_so_is_the_learner_afterwards(shard, tmp_path, machines):
    def scenario(w):
        sets = lambda: Datasets(
            loaders(1, 50).train_ds, [ItemGetter(0), ItemGetter(1)], splits=[range(45), range(45, 50)]
        )
        learn = sharded_learner(w, dls=lambda: sets().dataloaders(bs=w.bs(4), num_workers=0))
        sizes = lambda module: {name: len(held) for name, held in vars(module).items() if isinstance(held, dict)}
        traits = lambda module: (type(module), sorted(vars(module)), sizes(module))
        look = lambda: [*map(id, learn.model.parameters()), *map(traits, learn.model.modules())]
        before = look()
        cbs = [at("after_epoch", lambda learn: (learn.save("middle"), learn.export()))]
        fitted(w, learn, 1, {"shard": shard}, cbs=cbs)
        assert look() == before and learn.model[4].weight is learn.model[2].weight
        twin = deepcopy(learn)
        with pytest.raises(KeyError), w.ctx(learn, shard=shard):
            learn.fit(1, cbs=at("after_pred", throw(KeyError("all")), lambda learn: learn.iter == 2))
        assert look() == before
        twin.dls = loaders(4, 48)
        twin.fit(1)
        return learn.model.state_dict(), twin.model.state_dict(), read(w)

    def read(w):
        saved = torch.load("models/middle.pth", weights_only=False)
        states = [dict(sorted(held.items())) for held in saved["opt"]["state"]]
        return saved["model"], states, load_learner("export.pkl").model.state_dict()

    expected = same_as_one(scenario, 2, folder=tmp_path, machines=machines)
    assert_close(oracle(read, folder=tmp_path), expected[2])


def test_each_rank_keeps_only_its_part(shard):
    def kept(learn):
        params = list(learn.model.parameters())
        state = [v for held in learn.opt.state.values() for v in held.values() if isinstance(v, Tensor)]
        tensors = [getattr(t, "_local_tensor", t) for t in (*params, *(p.grad for p in params), *state)]
        storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}
        return sum(storages.values()) / (16 * sum(p.numel() for p in params))

    def scenario(w):
        model = lambda: nn.Sequential(nn.Linear(5, 128), *(nn.Linear(128, 128) for _ in range(8)), nn.Linear(128, 3))
        learn, note = learner(w, model=model), Note(kept)
        fitted(w, learn, 1)  # leaves a whole state, to be shed
        fitted(w, learn, 1, {"shard": shard}, cbs=note)
        return max(note.notes)

    assert max(ranks(scenario, 4)) < {"optimizer": 0.65, "model": 0.35}[shard]


def test_units_can_be_named_and_scalar_parameters_are_trained():
    class Scaled(Module):
        def __init__(self):
            self.body, self.scale = tied(), nn.Parameter(tensor(1.0))

        def forward(self, x):
            return self.body(x) * self.scale

    def scenario(w):
        results = []
        for units, count in ((None, 5), (LinBnDrop, 2), (["body.0", "body.7"], 3), (lambda m: hasattr(m, "eps"), 2)):
            note = Note(lambda learn: sum(hasattr(module, "unshard") for module in learn.model.modules()))
            learn = learner(w, train=50, model=Scaled)
            results.append(fitted(w, learn, 1, {"shard": "model", "shard_units": units}, cbs=note))
            assert w.is_oracle or note.notes[0] == count, note.notes
        return results

    same_as_one(scenario, 2)


def test_what_cannot_work_is_refused_before_training():
    def scenario(w):
        gan = GANLearner.wgan(loaders(4), nn.Linear(5, 3), nn.Linear(3, 1))
        for shard in ("optimizer", "model"):
            with pytest.raises(RuntimeError, match="does not work with a GAN"):
                fitted(w, gan, 1, {"shard": shard})
        for units, message in (("head", "matches no submodule"), ("2", "shares a weight")):
            with pytest.raises(ValueError, match=message):
                fitted(w, sharded_learner(w), 1, {"shard": "model", "shard_units": units})

    ranks(scenario)


def test_channels_last_is_refused_with_a_sharded_model_and_works_with_a_sharded_optimizer():
    def scenario(w):
        from fastai.callback.channelslast import ChannelsLast

        layers = lambda: [nn.Conv2d(5, 4, 2, padding=1), nn.Conv2d(4, 4, 2), nn.Conv2d(4, 3, 3, padding=1)]
        model = lambda: nn.Sequential(nn.Unflatten(1, (5, 1, 1)), *layers(), nn.Flatten())
        learn = learner(w, model=model, cbs=ChannelsLast(), opt_func=partial(SGD, mom=0.9))
        converted = learner(w, model=lambda: model().to(memory_format=torch.channels_last))
        if not w.is_oracle:
            for refused in (learn, converted):
                with pytest.raises(RuntimeError, match="channels_last.* 1.weight.*shard='optimizer'"):
                    fitted(w, refused, 1, {"shard": "model"})
        return fitted(w, learn, 1, {"shard": "optimizer"})

    same_as_one(scenario, 2, machines=1)


def test_weights_larger_than_a_bucket_reach_every_rank_of_a_sharded_optimizer():
    def scenario(w):
        if not w.is_oracle:
            sys.modules["fastai_dist.sharding.zero"]._BUCKET_BYTES = 64
        return fitted(w, sharded_learner(w), 1, {"shard": "optimizer"})

    same_as_one(scenario, 2, machines=1)


def test_an_error_on_one_rank_ends_the_job_with_that_error(shard):
    def scenario(w):
        fitted(
            w, sharded_learner(w), 1, {"shard": shard}, cbs=at("after_pred", throw(KeyError("one")), lambda _: w.on(1))
        )

    outcomes = job(scenario, limit=30)
    assert all(o.code for o in outcomes) and "KeyError" in outcomes[0].err and outcomes[0].err.count("Traceback") == 1


def resumable(w, shard=None, stop=None, opt_func=ranger):
    """The script that wrote the fixture: with shard='model' and stop=9, on 2 ranks."""
    learn = sharded_learner(w, bs=8, opt_func=opt_func)
    cbs = [] if w.is_oracle else [w.fd.CheckpointCallback("checkpoints", 4, keep=1)]
    cbs.append(at("before_batch", throw(SystemExit(0)), lambda learn: learn.train_iter == stop))
    return fitted(w, learn, 3, {"shard": shard, "split_batches": True}, cbs=cbs), optimizer_state(learn)


@pytest.mark.slow
def test_a_sharded_checkpoint_resumes_on_the_same_and_on_other_numbers_of_ranks(shard, tmp_path):
    ranks(partial(resumable, shard=shard, stop=9), 2, folder=tmp_path / "same")
    assert len(list((tmp_path / "same").glob("checkpoints/*.shards/*.distcp"))) == 2
    shutil.copytree(tmp_path / "same", tmp_path / "other")
    script = partial(resumable, shard=shard)
    assert_close(ranks(script, 2, folder=tmp_path / "same"), ranks(script, 2), 0)
    ranks(partial(resumable, shard=shard, stop=13), 3, folder=tmp_path / "other")
    outcomes = job(resumable, 1, folder=tmp_path / "other")
    assert "after step 12" in outcomes[0].out
    assert_close(values(outcomes)[0], oracle(resumable))


def test_a_stored_sharded_checkpoint_resumes_and_its_index_runs_no_code(tmp_path):
    from fastai_dist.checkpoint.files import shards
    from fastai_dist.checkpoint.files.storage import Storage

    shutil.copytree(Path(__file__).parent / "fixtures" / "format-1", tmp_path / "checkpoints")
    outcomes = job(partial(resumable, shard="model"), 3, folder=tmp_path)
    assert "after step 8" in outcomes[0].out
    assert_close(values(outcomes)[2], oracle(resumable))

    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    [folder] = (tmp_path / "checkpoints").glob("*.shards")
    (folder / ".metadata").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(pickle.UnpicklingError, match="mkdir"):
        shards.ShardReader(Storage(folder.parent), folder.name)
    assert not (tmp_path / "sprung").exists()


def test_an_index_may_name_an_enums_member_as_python_3_11_2_does_but_no_other_attribute(tmp_path):
    from torch.distributed.checkpoint.metadata import _MEM_FORMAT_ENCODING, Metadata

    from fastai_dist.checkpoint.files import shards
    from fastai_dist.checkpoint.files.storage import Storage

    def read(owner, name):
        class Attribute:
            def __reduce__(self):
                return getattr, (owner, name)

        (tmp_path / ".metadata").write_bytes(pickle.dumps(Attribute()))
        return shards.ShardReader(Storage(tmp_path.parent), tmp_path.name).read_metadata()

    assert read(_MEM_FORMAT_ENCODING, "TORCH_CHANNELS_LAST") is _MEM_FORMAT_ENCODING.TORCH_CHANNELS_LAST
    for owner in (_MEM_FORMAT_ENCODING, Metadata):
        with pytest.raises(pickle.UnpicklingError, match="__init__"):
            read(owner, "__init__")


class Box:
    def __init__(self, hidden):
        self.parts = {"hidden": hidden}


class Boxing(nn.Linear):
    """Its output is in an object that FSDP2 does not look into."""

    def forward(self, x):
        return Box(super().forward(x.parts["hidden"].relu_() if isinstance(x, Box) else x))


def test_units_may_return_a_view_that_is_changed_in_place_or_any_object():
    def model():
        sequences = [Lambda(lambda x: torch.stack([x, -x], 1)), nn.Linear(5, 7), nn.ReLU(True)]  # Linear gives a view
        unbox = Lambda(lambda box: box.parts["hidden"].sum(1))
        return nn.Sequential(*sequences, Boxing(7, 7), Boxing(7, 7), unbox, nn.Linear(7, 3))

    same_as_one(lambda w: fitted(w, learner(w, model=model), 1, {"shard": "model"}), 2, machines=1)
