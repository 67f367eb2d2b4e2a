"""Threads, ranks and loader workers follow a container's CPU quota, and a machine's ranks share its cores."""

import os

import pytest

from fastai_dist.common.cgroups import usable_cores
from tests.harness import ranks
from tests.launchers.jobs import write

V1 = "cpu/cpu.cfs_quota_us"


@pytest.mark.parametrize(
    ("listing", "files", "cores"),
    [
        ("0::/", {"cpu.max": "400000 100000"}, 4),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 96),
        ("0::/", {"cpu.max": "20000000 100000"}, 96),
        ("0::/pod/box", {"pod/cpu.max": "250000 100000", "pod/box/cpu.max": "max 100000"}, 3),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/1", {V1: "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ("2:cpu,cpuacct:/", {V1: "-1", "cpu/cpu.cfs_period_us": "100000"}, 96),
        ("0::/", {}, 96),
    ],
)
def test_the_usable_cores_are_the_least_of_the_mask_and_the_quotas(monkeypatch, tmp_path, listing, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(96)))
    write(tmp_path / "proc/self/cgroup", listing)
    for name, text in files.items():
        write(tmp_path / "sys/fs/cgroup" / name, text)
    assert usable_cores(tmp_path) == cores


def test_under_a_quota_each_rank_takes_its_share_as_threads_and_as_loader_workers():
    def scenario(w):
        import torch
        from fastai.data.core import TfmdDL
        from fastcore.basics import defaults, num_cpus

        from fastai_dist.patches import cpu_share

        cpu_share.visible_cores = lambda: 96
        cpu_share.usable_cores = lambda: 6
        del os.environ["OMP_NUM_THREADS"]
        torch.set_num_threads(96)
        defaults.cpus = num_cpus()  # as before the import
        cpu_share.share_cores()
        return torch.get_num_threads(), TfmdDL([0]).fake_l.num_workers

    assert ranks(scenario) == [[3, 3]] * 2


@pytest.mark.parametrize(
    "cores, machines, workers",
    [
        ([range(12)] * 3, 1, [4, 4, 4]),
        ([range(12)] * 3, 2, [6, 6, 12]),
        ([range(8), range(8, 12), range(8, 12)], 1, [8, 2, 2]),
    ],
    ids=["one machine", "two machines", "pinned by a scheduler"],
)
def test_the_ranks_of_a_machine_share_its_cores_as_loader_workers(cores, machines, workers):
    def scenario(w):
        from fastai.data.core import TfmdDL
        from fastcore.basics import defaults

        from fastai_dist.patches import cpu_share

        os.sched_getaffinity = lambda _: set(cores[w.rank])
        cpu_share.usable_cores = cpu_share.visible_cores  # whatever quota this machine has
        defaults.cpus = len(cores[w.rank])
        cpu_share.share_cores()
        return TfmdDL([0]).fake_l.num_workers, TfmdDL([0], num_workers=12).fake_l.num_workers

    assert ranks(scenario, 3, machines=machines) == [[count, 12] for count in workers]
