import compileall
import os
from pathlib import Path

import pytest
from hypothesis import settings

import covey

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


def pytest_sessionstart(session):
    """Under PYTHONDONTWRITEBYTECODE, each process that a test starts would compile it all anew."""
    if not hasattr(session.config, "workerinput"):
        compileall.compile_dir(covey.__path__[0], quiet=2)
        compileall.compile_dir(Path(__file__).parent, maxlevels=0, quiet=2)


@pytest.fixture(scope="session")
def shared_data():
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("COVEY_DATA", default)).resolve()
    if not folder.is_dir():
        pytest.skip(f"the reference data is not at {folder}; set COVEY_DATA")
    return folder
