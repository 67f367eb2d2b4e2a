"""What arrives of the objects that are sent between a caller and its workers."""

import io
import queue
import threading

import numpy as np
import pytest
import torch
from fasttransform import Transform

from fastai_dist.common import pickling
from fastai_dist.launchers.transfer import unsendable

CPU = torch.device("cpu")


def test_tensors_keep_their_values_and_what_they_share():
    base = torch.arange(12.0).reshape(3, 4)
    kinds = [base.bfloat16(), base.to(torch.uint16), base.to_sparse(), torch.empty(0), torch.nn.Parameter(base + 1)]
    whole, column, *others = pickling.loads(pickling.dumps([base, base[:, 1], *kinds]), CPU)
    torch.testing.assert_close(others, kinds)
    whole.zero_()
    assert column.tolist() == [0, 0, 0] and base.resize_(100).shape == whole.resize_(100).shape


def test_a_transform_keeps_its_dispatch():
    def double(x: int):
        return 2 * x

    transform = pickling.loads(pickling.dumps(Transform(double)), CPU)
    assert (transform(3), transform("a")) == (6, "a")


def test_large_data_goes_out_of_band_and_a_mapped_file_by_its_name(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(40_000).reshape(200, 200))
    mapped = np.load(tmp_path / "a.npy", mmap_mode="r")[50::2, 3:]
    data = [torch.ones(1 << 19), np.ones(9000), "é\ud800" * 9000, bytes(9000), mapped]
    file, buffers = io.BytesIO(), []
    pickling.Pickler(file, buffer_callback=buffers.append).dump(data)
    assert len(file.getvalue()) < 2000 and len(buffers) == 4
    got = pickling.loads(file.getvalue(), CPU, [np.array(buffer.raw()) for buffer in buffers])
    assert got[2:4] == data[2:4] and all(np.array_equal(got[index], data[index]) for index in (0, 1, 4))


def test_only_the_parts_that_cannot_be_pickled_are_lost_and_each_is_named(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(1, 1))
    with open(tmp_path / "log", "w") as model[0].log:
        result = {"model": model, "rest": [7, (n for n in ()), threading.Lock()]}
    file = io.BytesIO()
    pickler = unsendable.ForgivingPickler(file)
    pickler.dump(result)
    paths = unsendable.paths_to(pickler.left_out, {"r": result})
    assert paths == ["r['model'].0.log", "r['rest'][1]", "r['rest'][2]"]
    got = pickling.loads(file.getvalue(), CPU)
    assert got["model"][0].weight == model[0].weight and got["rest"][0] == 7
    assert pickling.loads(pickling.dumps(got["rest"]), CPU) == [7, None, None]


def test_an_object_that_needs_a_lost_part_is_lost_too_and_no_more():
    file = io.BytesIO()
    unsendable.ForgivingPickler(file).dump([queue.Queue(), 7])
    with pytest.warns(UserWarning, match="could not rebuild"):
        assert pickling.loads(file.getvalue(), CPU)[1] == 7
