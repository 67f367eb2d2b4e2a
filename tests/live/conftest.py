from tests.launchers.conftest import jobs  # noqa: F401
