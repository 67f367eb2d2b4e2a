"""Writing in the background, frozen weights, and `learn.load_checkpoint`."""

import pytest
from fastai.vision.all import *

from tests.checkpoint.runs import new_run
from tests.harness import assert_close, job, oracle, ranks, values
from tests.learners import at, fitted, learner, throw

TESTS = Path(__file__).parents[2]


def wide():
    """Its first layer has 1.2 MB, enough for a buffer or a file of its own. The last two share a weight."""
    model = nn.Sequential(nn.Linear(5, 60_001), nn.AdaptiveAvgPool1d(3), nn.Linear(3, 3), nn.Linear(3, 3))
    model[3].weight = model[2].weight
    return model


def with_frozen_body():
    model = wide()
    model[0].requires_grad_(False)
    return model


def test_training_goes_on_during_a_write_which_holds_the_state_from_its_start():
    def scenario(w):
        from fastai_dist.checkpoint.files.storage import Storage

        go_on, creating, then = threading.Event(), Storage.creating, {}
        Storage.creating = lambda *args: go_on.wait(30) and creating(*args)

        def step(learn):
            if learn.train_iter == 8:
                then.update(deepcopy(learn.model.state_dict()))
            if learn.train_iter == 12:
                assert not list(Path("checkpoints").glob("*.pt"))
                go_on.set()

        learn = learner(w, model=wide)
        fitted(w, learn, 1, cbs=[w.fd.CheckpointCallback("checkpoints", 8), at("before_batch", step)])
        loaded = [learner(w, model=wide).load_checkpoint(file) for file in sorted(Path("checkpoints").iterdir())]
        return [other.model.state_dict() for other in loaded], [then, learn.model.state_dict()]

    assert_close(*ranks(scenario, 1)[0], 0)


@pytest.mark.parametrize("shard", [None, *(pytest.param(s, marks=pytest.mark.slow) for s in ("model", "optimizer"))])
def test_frozen_weights_are_written_once_unless_they_change(shard):
    def scenario(w):
        def attempt(folder, stop=None):
            def change(learn):  # in a way that torch does not notice
                learn.model[0].weight.data.neg_()

            new_run()
            learn = learner(w, model=with_frozen_body, train=25)
            crash = at("before_batch", throw(KeyError(0)), lambda learn: learn.train_iter == stop)
            save = w.fd.CheckpointCallback(folder, 1)
            fitted(w, learn, 1, {"shard": shard}, cbs=[save, crash])
            fitted(w, learn, 1, {"shard": shard}, cbs=save)
            sizes = w.fd.rank0_first(lambda: {str(f): f.stat().st_size for f in Path(folder).rglob("*") if f.is_file()})
            changing = at("before_batch", change, lambda learn: learn.training and learn.train_iter == 1)
            return fitted(w, learn, 1, {"shard": shard}, cbs=[save, changing]), sizes

        with pytest.raises(KeyError):
            attempt("broken", 2)
        (resumed, sizes), (skipped, _), (unbroken, _) = attempt("broken"), attempt("broken"), attempt("whole")
        return resumed, skipped, unbroken, sizes, w.fd.rank0_first(os.listdir, "broken")

    for resumed, skipped, unbroken, sizes, files in ranks(scenario):
        assert_close([resumed, skipped], [unbroken, unbroken], 0)
        frozen = {name: size for name, size in sizes.items() if ".frozen" in name}
        assert all("fit1-000001" in name for name in frozen) and 1.4e6 < sum(frozen.values()) < 1.5e6
        assert all(size < 2e5 for name, size in sizes.items() if name not in frozen)
        assert sorted(name[:11] for name in files if name.endswith(".frozen")) == ["fit1-000001", "fit3-000003"]


def test_a_staged_copy_keeps_values_and_ties_when_its_buffers_are_used_again():
    from fastai_dist.checkpoint.files.staging import StagingBuffers

    staging = StagingBuffers(1)
    for rows in (600, 600, 601):
        tensors = {f"large {index}": torch.randn(rows, 500) for index in range(9)}
        tensors.update(small=torch.randn(3), tied=tensors["large 0"], transposed=torch.randn(500, rows).T)
        expected = deepcopy(tensors)
        copies = staging.copy(tensors)
        for tensor in tensors.values():
            tensor.zero_()
        assert_close(copies, expected, 0)
        assert copies["tied"] is copies["large 0"]


@pytest.mark.parametrize(
    "listing, folder, limit, stat",
    [
        ("0::/job/step", "job", "memory.max", "anon 300\nfile 600\nshmem 100"),
        ("4:memory:/job/step\n3:cpu:/", "memory/job", "memory.limit_in_bytes", "total_rss 400\ntotal_cache 600"),
    ],
)
def test_the_copy_must_fit_under_the_limit_of_a_container(tmp_path, listing, folder, limit, stat):
    from fastai_dist.checkpoint.files.free_memory import free_bytes

    assert free_bytes(tmp_path) > 1e6
    group = tmp_path / "sys/fs/cgroup" / folder
    files = {tmp_path / "proc/self/cgroup": listing, group / limit: "1000", group / "memory.stat": stat}
    for file, text in {**files, group / "step" / limit: "max\n"}.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    assert free_bytes(tmp_path) == 600


@pytest.mark.slow
def test_load_checkpoint_trains_on_as_if_the_fit_had_been_longer(tmp_path):
    def in_order(w, **options):
        learn = learner(w, model=wide, **options)
        learn.dls.train.shuffle = False
        return learn

    def longer(w):
        learn = in_order(w, bs=8)
        learn.fit(3)
        return learn.model.state_dict()

    def first(w):
        with (learn := in_order(w)).distrib_ctx(shard="model"):
            learn.fit(1, cbs=w.fd.CheckpointCallback("first"))
        with (learn := in_order(w, seed=1)).distrib_ctx():
            learn.load_checkpoint("first").fit(1, cbs=w.fd.CheckpointCallback("second"))

    def last(w):
        learn = in_order(w, bs=8, seed=2)
        learn.load_checkpoint(Path("second")).fit(1)
        with pytest.warns(UserWarning, match="Only the model is loaded .* the optimizer"):
            other = in_order(w, opt_func=SGD).load_checkpoint(max(Path("second").iterdir()))
        assert not any(other.opt.state[p].keys() - {"do_wd"} for p in other.model.parameters())
        with pytest.raises(RuntimeError, match=r"another model. Only it has: 0.bias \(60001,\)"):
            learner(w).load_checkpoint("second")
        for missing in ("third", "second/fit9-000001.fastai_dist.pt"):
            with pytest.raises(FileNotFoundError, match=f"no checkpoint.*{missing}"):
                learn.load_checkpoint(missing)
        with pytest.raises(RuntimeError, match="did not write it"):
            learn.load_checkpoint(learn.save("model").rename("model.pt"))
        return learn.model.state_dict()

    ranks(first, folder=tmp_path)
    assert_close(ranks(last, 1, folder=tmp_path)[0], oracle(longer), 1e-4)


@pytest.mark.slow
def test_a_sharded_model_takes_its_part_of_any_checkpoint_and_is_never_gathered():
    def scenario(w):
        from torch.distributed.tensor import DTensor

        results = []
        for shard in (None, "optimizer", "model"):
            source = learner(w, model=wide, opt_func=ranger, train=25)
            fitted(w, source, 1, {"shard": shard}, cbs=w.fd.CheckpointCallback(str(shard)))

            def load(learn, shard=shard):
                full_tensor, DTensor.full_tensor = DTensor.full_tensor, None
                learn.load_checkpoint(str(shard))
                DTensor.full_tensor = full_tensor
                assert isinstance(learn.opt.opt.state[learn.model[0].weight]["grad_avg"], DTensor)
                raise CancelFitException

            target = learner(w, model=wide, opt_func=ranger, seed=1)
            fitted(w, target, 1, {"shard": "model"}, cbs=at("before_epoch", load))
            for learn in (source, target):
                state = learn.opt.state_dict()
                moments = [dict(sorted(entry.items())) for entry in state["state"]]
                results.append([learn.model.state_dict(), moments, state["slow_weights"], state["count"]])
        return results

    for results in ranks(scenario, 3):
        assert_close(results[1::2], results[::2], 0)


@pytest.mark.slow
def test_a_model_built_on_meta_resumes_its_second_fit_and_loads_a_checkpoint_without_being_whole(tmp_path):
    def script(w, stop=None):
        def on_meta():
            with torch.device("meta"):
                return with_frozen_body()

        learn = learner(w, bs=12, train=37, model=with_frozen_body if w.is_oracle else on_meta)
        if w.is_oracle:
            learn.model.load_state_dict(weights)
        cbs = [] if w.is_oracle else [w.fd.CheckpointCallback("checkpoints", 2)]
        with w.ctx(learn, shard="model", weights="weights.pt", split_batches=True):
            learn.fit_one_cycle(1, cbs=cbs)
            learn.fit(2, cbs=[*cbs, at("before_batch", throw(SystemExit(0)), lambda learn: learn.train_iter == stop)])
        if w.is_oracle:
            return [learn.model.state_dict(), learn.validate()]
        other = learner(w, bs=12, model=on_meta, seed=1)
        with pytest.raises(RuntimeError, match="Call load_checkpoint inside"):
            other.load_checkpoint("checkpoints")
        with other.distrib_ctx(shard="model", split_batches=True):
            scores = other.load_checkpoint("checkpoints").validate()
            assert all(hasattr(param, "placements") for param in other.model.parameters())
            with other.unsharded():
                return [deepcopy(other.model.state_dict()), scores]

    set_seed(0)
    weights = wide().state_dict()
    torch.save(weights, tmp_path / "weights.pt")
    ranks(partial(script, stop=7), 2, folder=tmp_path)
    outcomes = job(script, 3, folder=tmp_path)
    assert re.search("(?s)skipping fit 1.*resuming fit 2 in epoch 1, after step 6", outcomes[0].out)
    assert_close(values(outcomes)[2], oracle(script), 1e-4)
    assert outcomes[0].err == "" and len(list(tmp_path.glob("checkpoints/*.frozen"))) == 1


def test_load_checkpoint_skips_a_damaged_one_of_a_folder(tmp_path):
    shutil.copytree(TESTS / "checkpoint/fixtures/format-1", tmp_path / "checkpoints")
    older, newest = sorted((tmp_path / "checkpoints").iterdir())
    newest.write_bytes(b"cut off")
    [outcome] = job(lambda w: learner(w).load_checkpoint("checkpoints").model[0].weight, 1, folder=tmp_path)
    assert_close(values([outcome])[0], torch.load(older)["weights"]["model/0.weight"], 0)
    assert f"{newest.name} is damaged" in outcome.err
