"""fastai draws its progress with the two names that `switch_to_notebook_bars` rebinds."""

from fastai.test_utils import synth_learner
from fastprogress.fastprogress import NBMasterBar, NBProgressBar

from tests.harness import ranks


def test_fastai_progress_callback_takes_its_bars_from_module_globals():
    def scenario(w):
        from fastai.callback.progress import ProgressCallback

        from fastai_dist.compat.launch_internals import switch_to_notebook_bars, uses_notebook_bars

        before = uses_notebook_bars()
        switch_to_notebook_bars()
        learn = synth_learner()
        bars = ProgressCallback()
        bars.learn = learn
        learn.n_epoch = 1
        learn.dl = learn.dls.train
        learn.recorder.metric_names = []
        bars.before_fit()
        bars.before_train()
        return before, uses_notebook_bars(), type(bars.mbar), type(bars.pbar)

    assert ranks(scenario, 1) == [[False, True, NBMasterBar, NBProgressBar]]
