"""A model of torch's and fastai's own layers is probed once. Any other is probed in every call."""

from fastai.vision.all import *

from tests.harness import ranks, same_as_one
from tests.learners import fitted, learner

SWITCH = {"centres": False, "inner": False}


def test_only_a_model_with_no_code_of_the_user_s_is_spared_a_second_probe():
    def scenario(w):
        probe = sys.modules["fastai_dist.global_batch.probe"].Probe
        make, probes = probe.__init__, []
        probe.__init__ = lambda *args: probes.append(1) or make(*args)

        def probes_in_second_call(*layers):
            learn = learner(w, model=lambda: nn.Sequential(LinBnDrop(5, 3, p=0.1), *layers))
            with w.ctx(learn):
                learn.validate()
                probes.clear()
                learn.validate()
            return len(probes)

        return probes_in_second_call(Flatten()), probes_in_second_call(Lambda(lambda x: x))

    assert ranks(scenario) == [[0, 1]] * 2


def test_a_change_between_two_calls_is_noticed(n):
    def scenario(w):
        def before_and_after(layer, change):
            learn = learner(w, model=lambda: nn.Sequential(nn.Linear(5, 3), layer))
            with w.ctx(learn):
                before = learn.get_preds()
                change(layer)
                return before, learn.get_preds()

        def patch_flatten(_):
            Flatten.forward = lambda self, x: x - x.mean(0)

        return {
            "a setting": before_and_after(nn.Softmax(1), lambda layer: setattr(layer, "dim", 0)),
            "a global": before_and_after(
                Lambda(lambda x: x - x.mean(0) if SWITCH["centres"] else x), lambda _: SWITCH.update(centres=True)
            ),
            "a global, behind a function of fastcore's": before_and_after(
                Lambda(compose(torch.tanh, lambda x: x - x.mean(0) if SWITCH["inner"] else x)),
                lambda _: SWITCH.update(inner=True),
            ),
            "a patch": before_and_after(Flatten(), patch_flatten),
        }

    same_as_one(scenario, n, divides=False)  # counting rows patches the layers, which would then never be stock


def test_remembered_verdicts_give_one_process_s_answer(n):
    def scenario(w):
        learn = learner(w, norm=True, train=50)
        results = []
        for _ in range(2):
            results.append(deepcopy(fitted(w, learn, 1)))
            with w.ctx(learn):
                results.append([learn.validate(), learn.get_preds(with_loss=True)])
        return results

    same_as_one(scenario, n, divides=False)
