"""With no variable set, a user's processes find one secret, and nobody else can read it."""

import os
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from fastai_dist.errors import DistributedError
from fastai_dist.network import secret
from fastai_dist.network.refusals import RefusalLog
from fastai_dist.network.secret import job_secret


@pytest.fixture
def file(monkeypatch, tmp_path):
    monkeypatch.delenv("XDG_CONFIG_HOME")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / "home/.config/fastai_dist/secret"


def test_many_that_start_at_once_make_one_private_file(file, monkeypatch):
    all_have_a_draft = threading.Barrier(8, timeout=60)
    monkeypatch.setattr(os, "fsync", lambda descriptor: all_have_a_draft.wait())
    with ThreadPoolExecutor(8) as pool:
        (found,) = set(pool.map(secret._read_or_make, [file] * 8))
    assert found == job_secret() == file.read_bytes().strip() and len(found) == 64
    assert file.stat().st_mode & 0o777 == 0o600 and list(file.parent.iterdir()) == [file]


def test_a_copy_is_read_whatever_its_line_end_and_is_made_private_but_an_empty_one_is_refused(file):
    file.parent.mkdir(parents=True)
    file.write_bytes(b"\n")
    with pytest.raises(DistributedError, match="secret is empty"):
        job_secret()
    file.write_bytes(b"copied\r\n")
    file.chmod(0o644)
    assert job_secret() == b"copied" and file.stat().st_mode & 0o777 == 0o600


def test_only_the_explicit_setting_gives_no_secret_and_the_variable_comes_first(file, monkeypatch):
    monkeypatch.setenv("FASTAI_DIST_TRUST_NETWORK", "1")
    assert job_secret() == b""
    monkeypatch.setenv("FASTAI_DIST_SECRET", "given")
    assert job_secret() == b"given" and not file.exists()
    monkeypatch.setenv("FASTAI_DIST_SECRET", " ")
    monkeypatch.setenv("FASTAI_DIST_TRUST_NETWORK", "false")
    with pytest.raises(DistributedError, match="is not 0 or 1"):
        job_secret()
    monkeypatch.setenv("FASTAI_DIST_TRUST_NETWORK", "0")
    assert len(job_secret()) == 64


def test_without_a_home_to_write_to_a_temporary_folder_serves_unless_others_can_open_it(file, tmp_path):
    (tmp_path / "home").touch()
    folder = tmp_path / f"fastai_dist-user-{os.getuid()}"
    folder.mkdir()
    folder.chmod(0o777)
    (folder / "secret").write_text("planted")
    with pytest.raises(DistributedError, match="is open to another user.*Set FASTAI_DIST_SECRET"):
        job_secret()
    folder.rename(tmp_path / "elsewhere")
    assert job_secret() == (folder / "secret").read_bytes().strip() != b"planted"


def test_what_strangers_write_as_their_names_gives_a_few_plain_lines():
    store = dist.HashStore()
    log = RefusalLog(29400)
    assert log.new_lines(store) == []
    store.append("fastai_dist/refused", b" \x1b[2J\xff" + b"x" * 500)
    (line,) = log.new_lines(store)
    assert line.isprintable() and "x" * 65 not in line and log.new_lines(store) == []
    store.append("fastai_dist/refused", "".join(f" host{number}" for number in range(100)))
    assert len(log.new_lines(store)) == 9
