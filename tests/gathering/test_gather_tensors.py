import pytest
from fastai.vision.all import *

from tests.harness import assert_close, ranks


def rows_of(rank):
    """Two rows, then none, then four."""
    return torch.arange([6.0, 0.0, 12.0][rank]).view(-1, 3) + 10 * rank


@pytest.mark.parametrize("options", [{}, {"machines": 2}, pytest.param({"gpus": True}, marks=pytest.mark.gpu)], ids=str)
def test_uneven_and_empty_rows_are_joined_and_gradients_are_summed(options):
    def scenario(w):
        own = rows_of(w.rank).to(w.device).requires_grad_(w.rank != 1)
        joined = w.fd.gather_tensors(own)
        (joined.square().sum() * (w.rank + 1)).backward()
        flags = w.fd.gather_tensors(TensorCategory(torch.ones(w.rank, dtype=torch.bool)))
        assert str(joined.device) == w.device and type(flags) is TensorCategory
        return joined, own.grad, flags

    for rank, (joined, grad, flags) in enumerate(ranks(scenario, 3, **options)):
        assert_close(joined, torch.cat([rows_of(other) for other in range(3)]), 0)
        assert_close(grad, None if rank == 1 else 2 * rows_of(rank) * (1 + 2 + 3), 0)
        assert flags.tolist() == [True] * 3


def test_a_mismatch_is_an_error_on_every_rank_and_the_job_goes_on():
    def scenario(w):
        mismatches = {
            r"float32 of shape \(1,\).*rank 1's torch.int64": torch.zeros(
                1, dtype=[torch.float32, torch.int64][w.rank]
            ),
            r"shape \(2, 3\).*shape \(2, 4\)": torch.zeros(2, 3 + w.rank),
            r"shape \(2,\).*shape \(2, 2\)": torch.zeros([2] * (1 + w.rank)),
            "rank 0 gave a 0-d tensor": torch.zeros(()),
        }
        for message, own in mismatches.items():
            with pytest.raises(RuntimeError, match=message):
                w.fd.gather_tensors(own)
        with pytest.raises(TypeError, match="not a list.*gather_objects"):
            w.fd.gather_tensors([1])
        return w.fd.gather_tensors(tensor([w.rank])).tolist()

    assert ranks(scenario) == [[0, 1]] * 2


def test_one_process_gets_its_tensor_back():
    assert ranks(lambda w: w.fd.gather_tensors(own := torch.ones(2)) is own, 1) == [True]
