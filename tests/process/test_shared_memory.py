import torch

from tests.harness import ranks


def test_sums_of_any_size_are_exact_and_a_mismatch_is_reported(n):
    def scenario(w):
        from fastai_dist.process.state import current_job

        memory = current_job().memory
        for size in (1, 7, 131_072, 131_073, 1_000_003):
            for dtype in (torch.float32, torch.float64):
                mine = torch.arange(size, dtype=dtype) * (w.rank + 1)
                assert memory.all_reduce(mine, 0.5)
                assert torch.equal(mine, torch.arange(size, dtype=dtype) * sum(range(n + 1)) / 2)
        return memory.all_reduce(torch.ones(2 + w.rank)), memory.all_reduce(torch.ones(2), tag=w.rank)

    assert ranks(scenario, n) == [[False, False]] * n
