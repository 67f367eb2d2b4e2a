"""Subclasses and libraries that replace parts of fastai's loop train as they do in one process."""

import cloudpickle
from fastai.vision.all import *

from tests.harness import ranks, same_as_one
from tests.learners import Note, at, fitted, learner, loaders, mlp, points


def test_overrides_of_the_loop_run_and_the_fit_is_still_distributed(n):
    def scenario(w):
        calls = Counter()

        class Replacing(Learner):
            def _with_events(self, f, event_type, ex, final=lambda: None):
                calls["replaced " + event_type] += 1
                try:
                    self(f"before_{event_type}")
                    f()
                except ex:
                    self(f"after_cancel_{event_type}")
                self(f"after_{event_type}")
                final()

        class Extending(Learner):
            def _with_events(self, f, event_type, ex, final=lambda: None):
                calls["extended " + event_type] += 1
                super()._with_events(f, event_type, ex, final)

            def _call_one(self, event_name):
                calls["extended " + event_name] += 1
                super()._call_one(event_name)

        def trained(kind):
            set_seed(0)
            learn = kind(loaders(w.bs(4)), mlp(norm=False), loss_func=CrossEntropyLossFlat(), metrics=accuracy)
            learn.fit_one_cycle(2, cbs=None if w.is_oracle else w.fd.DistributedTrainer())
            return learn.model.state_dict(), learn.recorder.values

        results = [trained(Replacing), trained(Extending)]

        def call_one(self, name):
            calls["patched " + name] += 1
            for callback in sorted(self.cbs, key=lambda callback: callback.order):
                callback(name)

        Learner._call_one = call_one
        Learner._with_events = (
            vars(Replacing)["_with_events"] if w.is_oracle else inspect.unwrap(Replacing._with_events)
        )
        return results, trained(Learner), dict(calls)

    same_as_one(scenario, n, machines=1)


def test_an_exported_subclass_does_not_need_this_package():
    def scenario(w):
        class Own(Learner):
            def _with_events(self, *args):
                Learner._with_events(self, *args)

        data = Datasets(points(20), [ItemGetter(0), ItemGetter(1)], splits=[range(16), range(16, 20)])
        learn = Own(data.dataloaders(bs=4, num_workers=0), mlp(), loss_func=CrossEntropyLossFlat())
        fitted(w, learn, 1)
        learn.export(pickle_module=cloudpickle)
        return w.rank == 0 and b"fastai_dist" in Path("export.pkl").read_bytes()

    assert ranks(scenario) == [False, False]


def test_a_recorder_that_chooses_its_own_metrics(n):
    def scenario(w):
        def after_batch(self):
            for metric in [self.smooth_loss, self.metrics[0]] if self.training else [self.loss, *self.metrics[1:]]:
                metric.accumulate(self.learn)

        Recorder.after_batch = after_batch
        Recorder.before_train = lambda self: self.metrics[0].reset()
        Recorder.before_validate = lambda self: [metric.reset() for metric in (self.loss, *self.metrics[1:])]
        spread = lambda pred, y: pred.std()
        learn = learner(w, metrics=[spread, accuracy, lambda pred, y: pred.max()])
        learn.remove_cb(ProgressCallback)
        return fitted(w, learn)

    same_as_one(scenario, n, machines=1)


def test_a_copy_of_the_loaders_that_is_made_in_a_fit_is_ordinary():
    def scenario(w):
        kept = []
        keep = at("before_fit", lambda learn: kept.extend([deepcopy(learn.dls), pickle.dumps(learn.dls)]))
        learn = learner(w, cbs=[keep, at("after_fit", lambda learn: setattr(learn, "dls", kept[0]))])
        result = fitted(w, learn)
        return result, type(learn.dls.valid).__name__, len(learn.dls.valid.dataset), b"fastai_dist" in kept[1]

    same_as_one(scenario, 2, machines=1)


def test_parameters_that_get_new_storage_are_still_averaged(n):
    def scenario(w):
        @torch.no_grad()
        def renew(learn):
            for param in learn.model.parameters():
                param.set_(param.clone())

        return fitted(
            w, learner(w, cbs=at("after_step", renew)), options={} if w.is_oracle else {"bucket_cap_mb": 1e-4}
        )

    same_as_one(scenario, n, machines=2)


def test_to_detach_can_be_called_on_the_loader():
    def scenario(w):
        note = Note(lambda learn: learn.dl.to_detach(learn.pred, cpu=True, gather=True))
        fitted(w, learner(w, train=48), 1, cbs=note)
        return {(tuple(pred.shape), pred.requires_grad) for pred in note.notes}

    assert ranks(scenario) == [{((4, 3), False)}] * 2
