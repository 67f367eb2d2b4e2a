import pytest

from tests.launchers.jobs import Jobs


@pytest.fixture
def jobs(tmp_path):
    with Jobs(tmp_path) as jobs:
        yield jobs
