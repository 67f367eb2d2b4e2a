"""Files are written wherever a plain `open` can write them."""

import errno
import os

import pytest

from fastai_dist.common.replacing import replacing

REFUSED = {
    "a mounted bucket": {"replace": errno.ENOSYS, "unlink": errno.EPERM, "chmod": errno.EPERM},
    "an SMB share": {"chmod": errno.EPERM, "fsync": errno.EINVAL},
    "a file that is a mount": {"replace": errno.EBUSY},
}


def refuse(monkeypatch, calls):
    for name, number in calls.items():

        def refused(*args, number=number, **kwargs):
            raise OSError(number, os.strerror(number))

        monkeypatch.setattr(os, name, refused)


@pytest.mark.parametrize("place", REFUSED)
def test_a_refused_call_loses_no_save(tmp_path, monkeypatch, place):
    with monkeypatch.context() as patch:
        refuse(patch, REFUSED[place])
        for content in (b"first", b"second", b"third"):
            with replacing(tmp_path / "model.pth") as target:
                target.write_bytes(content)
            assert (tmp_path / "model.pth").read_bytes() == content
    left = [file.stat().st_size for file in tmp_path.glob(".*")]
    assert left == ([0] if "unlink" in REFUSED[place] else [])


def test_a_disk_that_fails_leaves_the_old_file(tmp_path, monkeypatch):
    (tmp_path / "model.pth").write_bytes(b"old")
    refuse(monkeypatch, {"fsync": errno.EIO})
    with pytest.raises(OSError, match="Input/output"), replacing(tmp_path / "model.pth") as target:
        target.write_bytes(b"new")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]
