"""A fit that is cut short and run again ends as an unbroken one does."""

import signal

import pytest
from fastai.text.all import *
from torch.utils import data as td

from tests.harness import assert_close, job, oracle, ranks, values
from tests.learners import Counting, Note, at, halves, learner, loaders, points, report


class Crash(Exception):
    pass


def crash_at(step, event="before_batch"):
    """Counts the training batches of the whole script."""

    def count(learn):
        learn.batches = getattr(learn, "batches", 0) + learn.training
        return learn.training and learn.batches == step

    def crash(learn):
        raise Crash("now")

    return at(event, crash, count)


def resumable(w, make, train, crashes, every, options=None):
    """Run `train` on a new Learner until it gets through. Each attempt crashes after so many batches."""
    folder = f"checkpoints-{len(crashes)}-{make.__name__}"
    for step in [*crashes, None]:
        learn = make(w)
        learn.add_cbs([w.fd.CheckpointCallback(folder, every), crash_at(step)])
        with pytest.raises(Crash) if step else ContextManagers([]), w.ctx(learn, **(options or {})):
            train(learn)
    return report(learn), learn.opt.state_dict()["state"], torch.rand(1), random.random()


def test_lazy_layers_are_refused_until_they_have_weights():
    def scenario(w):
        learn = learner(w, model=lambda: nn.LazyLinear(3))
        train = lambda: learn.fit(1, cbs=w.fd.CheckpointCallback("run"))
        with w.ctx(learn):
            with pytest.raises(RuntimeError, match="Run one batch through it"):
                train()
            learn.model(torch.zeros(1, 5))
            train()
        return len(learn.recorder.values)

    assert ranks(scenario) == [1, 1]


def jitter(item):
    return item[0] + 0.1 * torch.randn(5) + 0.1 * np.random.rand(), item[1]


def noisy(w, **options):
    dls = lambda: loaders(4, 50, after_item=ItemTransform(jitter), **options)
    return learner(w, dls=dls, norm=True, dropout=0.3, splitter=halves)


def with_workers(w):
    return noisy(w, num_workers=1)


def with_torch(w):
    dls = lambda: DataLoaders(td.DataLoader(points(50), 4, True), td.DataLoader(points(9), 4))
    return learner(w, dls=dls, dropout=0.3, opt_func=partial(OptimWrapper, opt=torch.optim.AdamW), splitter=halves)


def with_lookahead(w):
    learn = learner(w, dropout=0.3, opt_func=ranger, cbs=GradientAccumulation(7), splitter=halves)
    learn.recorder.train_metrics = True
    return learn


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("every", [2, None])
@pytest.mark.slow
def test_a_resumed_fine_tune_is_bit_identical(count, every):
    def scenario(w):
        train = lambda learn: learn.fine_tune(3, 0.02)
        for make in (noisy, with_torch, with_lookahead, *[with_workers] * (count == 2)):
            expected = resumable(w, make, train, [], every)
            assert_close(resumable(w, make, train, [4, 6, 1, 7], every), expected, 0, make.__name__)
        return True

    assert all(ranks(scenario, count))


def test_checkpoints_do_not_change_the_result_of_plain_fastai():
    def scenario(w):
        learn = noisy(w)
        learn.fine_tune(2, cbs=None if w.is_oracle else w.fd.CheckpointCallback("checkpoints", 3))
        return report(learn), torch.rand(1)

    assert_close(ranks(scenario, 1)[0], oracle(scenario), 0)


@pytest.mark.slow
def test_trackers_the_scaler_the_log_and_the_users_own_state_are_kept():
    class Tally(Callback):
        seen = 0

        def after_step(self):
            self.seen += 1

        def state_dict(self):
            return {"seen": self.seen}

        def load_state_dict(self, state):
            self.seen = state["seen"]

    def scenario(w):
        ends = []

        def train(learn):
            def real_scaler(learn):
                learn.scaler = torch.amp.GradScaler("cpu", growth_interval=4)

            scales = at("after_epoch", lambda learn: setattr(learn, "scale", learn.scaler.get_scale()))
            trackers = [SaveModelCallback(), ReduceLROnPlateau(patience=2, factor=2), EarlyStoppingCallback(patience=4)]
            tally, log = Tally(), CSVLogger()
            learn.to_fp16().fit(40, 0.5, cbs=[*trackers, tally, log, scales, at("before_fit", real_scaler, order=12)])
            ends.append((tally.seen, learn.scale, pd.read_csv("history.csv").drop(columns="time").values))

        return resumable(w, noisy, train, [], 3), resumable(w, noisy, train, [17, 12, 9], 3), ends

    for unbroken, resumed, ends in ranks(scenario):
        assert_close([resumed, ends[1]], [unbroken, ends[0]], 0)
        assert len(unbroken[0]["log"]) < 40 and len(set(unbroken[0]["lrs"])) > 1


def test_a_language_models_hidden_state_and_unsynchronised_buffers_are_kept():
    def language(w):
        set_seed(0)
        documents = L(torch.randint(10, (length,)) for length in range(5, 25))
        dls = DataLoaders(*(LMDataLoader(documents, bs=2, seq_len=6, shuffle=shuffle) for shuffle in (True, False)))
        config = {**awd_lstm_lm_config, "emb_sz": 6, "n_hid": 6, "n_layers": 1}
        return LMLearner(dls, get_language_model(AWD_LSTM, 10, config), loss_func=CrossEntropyLossFlat())

    def unsynchronised(w):
        return learner(w, train=48, norm=True)

    def scenario(w):
        run = partial(resumable, w, train=lambda learn: learn.fit_one_cycle(2), every=2, options={"sync_bn": False})
        return [[run(make, crashes=crashes) for make in (language, unsynchronised)] for crashes in ([], [4, 7])]

    for unbroken, resumed in ranks(scenario):
        assert_close(resumed, unbroken, 0)


def script(crash=None, options=None, every=2):
    def scenario(w):
        learn = learner(w, bs=6, train=50, norm=True, splitter=halves)
        seen = Note(lambda learn: (learn.epoch, learn.pct_train, learn.x[:, 0].tolist()))
        cbs = [] if w.is_oracle else [w.fd.CheckpointCallback("checkpoints", every), crash_at(crash), seen]
        with pytest.raises(Crash) if crash else ContextManagers([]), w.ctx(learn, **(options or {})):
            learn.fit_one_cycle(2, cbs=cbs)
        return report(learn), seen.notes

    return scenario


def test_on_other_numbers_of_ranks_split_batches_gives_the_same_to_rounding(tmp_path):
    split = {"split_batches": True}
    for count, crash in ((2, 4), (1, 6), (3, 5)):
        ranks(script(crash, split), count, folder=tmp_path)
    assert_close(ranks(script(None, split), 2, folder=tmp_path)[1][0], oracle(script())[0])


def test_on_another_number_of_ranks_the_rest_of_the_epoch_is_seen_once_and_the_schedule_goes_on(tmp_path):
    before = ranks(script(3), 2, folder=tmp_path)
    after = ranks(script(), 3, folder=tmp_path)
    restored = 2  # each rank's notes begin with those that rank 0 had at the checkpoint
    after = [(result, notes[restored:]) for result, notes in after]
    seen = [x for _, notes in before + after for epoch, _, xs in notes if epoch == 0 for x in xs]
    assert sorted(seen) == sorted(float(x[0]) for x, _ in points(50))
    assert after[0][1][0][1] == pytest.approx(before[0][1][-1][1] + 1 / 6) and after[0][1][-1][1] == pytest.approx(1)


def test_skipped_batches_are_not_loaded_and_one_line_says_what_happened():
    def scenario(w):
        def counting(w):
            return learner(w, dls=lambda: DataLoaders(DataLoader(Counting(points(48)), bs=4), DataLoader([], bs=4)))

        def train(learn):
            Counting.loaded.clear()
            learn.fit(1)
            learn.fit(1)

        resumable(w, counting, train, [6 + 5], 2)
        return Counting.loaded

    outcomes = job(scenario)
    assert values(outcomes) == [[32, 33, 34, 35, 40, 41, 42, 43], [36, 37, 38, 39, 44, 45, 46, 47]]
    said = re.findall("fastai_dist: (.*? fit .*?)(?:;|, from)", outcomes[0].out + outcomes[1].out)
    assert said == ["skipping fit 1, which had finished", "resuming fit 2 in epoch 0, after step 4"]


@pytest.mark.parametrize(
    "count, number, event",
    [(3, signal.SIGTERM, "after_pred"), (2, signal.SIGUSR1, "after_validate"), (1, signal.SIGTERM, "after_step")],
)
def test_a_signal_to_one_rank_makes_all_save_and_exit_with_no_step_lost(tmp_path, count, number, event):
    def scenario(w, signalled=False):
        learn, handler = noisy(w), signal.getsignal(signal.SIGTERM)
        send = at(
            event, lambda _: os.kill(os.getpid(), number), lambda learn: signalled and learn.epoch == 1 and w.on(1)
        )
        steps = at("after_step", lambda _: print(end="x", file=open(f"steps{w.rank}", "a"), flush=True))  # noqa: SIM115
        with w.ctx(learn):
            learn.fit_one_cycle(3, cbs=[w.fd.CheckpointCallback("checkpoints", 1000), send, steps])
        assert signal.getsignal(signal.SIGTERM) == handler
        return report(learn), Path(f"steps{w.rank}").read_text()

    stopped = job(partial(scenario, signalled=True), count, folder=tmp_path)
    assert [(o.code, o.err) for o in stopped] == [(128 + number, "")] * count
    assert f"stopped by {number.name}" in stopped[0].out
    assert_close(ranks(scenario, count, folder=tmp_path), ranks(scenario, count), 0)
