"""Backward passes that the user runs, in a Learner's own loop or in a callback."""

from fastai.vision.all import *

from tests.harness import job, same_as_one
from tests.learners import at, fitted, learner, per_rank, throw


class OwnLoop(Learner):
    def _do_one_batch(self):
        self.pred = self.model(*self.xb)
        self("after_pred")
        self.loss_grad = self.loss_func(self.pred, *self.yb)
        self.loss = self.loss_grad.clone()
        self("after_loss")
        if self.training:
            self("before_backward")
            self.loss_grad.backward()
            self._with_events(self.opt.step, "step", CancelStepException)
            self.opt.zero_grad()


class Eventless(Learner):
    def _do_one_batch(self):
        self.pred = self.model(*self.xb)
        self.loss = self.loss_func(self.pred, *self.yb)
        if self.training:
            self.loss.backward()
            self.opt.step()
            self.opt.zero_grad()


def test_a_loop_that_fires_no_events_within_the_batch():
    def scenario(w):
        learn = learner(w, loss_func=CrossEntropyLossFlat(weight=tensor([1.0, 2, 3])))
        learn.__class__ = Eventless
        return fitted(w, learn)

    same_as_one(scenario, 2, machines=1)


def second_pass(learn):
    learn.loss_func(learn.model(learn.x * 1.1), learn.y).backward()


def test_a_learner_with_a_loop_of_its_own(n):
    def scenario(w):
        results = []
        for cbs in ([], [GradientAccumulation(w.bs(8)), GradientClip(0.1)]):
            learn = learner(w, loss_func=CrossEntropyLossFlat(weight=tensor([1.0, 2, 3])))
            learn.__class__ = OwnLoop
            results.append(fitted(w, learn, cbs=cbs))
        return results

    same_as_one(scenario, n)


def test_a_callback_that_adds_a_backward_pass_or_replaces_the_learners(n):
    def scenario(w):
        instead = [
            at("before_backward", lambda learn: learn.loss_grad.backward()),
            at("before_backward", throw(CancelBackwardException()), order=1),
        ]
        return [
            fitted(w, learner(w, train=50, norm=True), cbs=cbs)
            for cbs in (at("after_backward", second_pass), per_rank(at("before_step", second_pass)), instead)
        ]

    same_as_one(scenario, n)


def test_a_backward_pass_on_one_rank_is_refused_before_the_step_and_free_after_it():
    def scenario(w):
        def probe(learn):
            learn.model(learn.x.clone().requires_grad_()).sum().backward()
            learn.opt.zero_grad()

        fitted(w, learner(w), 1, cbs=at("after_step", probe, lambda _: w.rank == 0))
        print("free", flush=True)
        fitted(w, learner(w), 1, cbs=at("before_step", probe, lambda _: w.rank == 0))

    outcomes = job(scenario, limit=30)
    assert all(outcome.code and "free" in outcome.out for outcome in outcomes)
    assert "Only some ranks ran a backward pass" in outcomes[0].err
