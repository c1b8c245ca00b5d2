import compileall
import gc
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

import covey

# Tests share the cores, so an idle thread of PyTorch or BLAS must not spin on one.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Every sum syncs a journal to disk. In memory that is free, and a killed process loses no more.
if Path("/dev/shm").is_dir() and shutil.disk_usage("/dev/shm").free > 8 << 30:
    os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", "/dev/shm")

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


def pytest_sessionstart(session):
    """Under PYTHONDONTWRITEBYTECODE, each process that a test starts would compile it all anew."""
    if not hasattr(session.config, "workerinput"):
        compileall.compile_dir(covey.__path__[0], quiet=2)
        compileall.compile_dir(Path(__file__).parent, maxlevels=0, quiet=2)


def pytest_collection_finish():
    """Or each full collection of garbage would walk all that the tests have imported."""
    gc.freeze()


@pytest.fixture(scope="session")
def shared_data():
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("COVEY_DATA", default)).resolve()
    if not folder.is_dir():
        pytest.skip(f"the reference data is not at {folder}; set COVEY_DATA")
    return folder


@pytest.fixture
def brief_grace(monkeypatch):
    """For tests in which a member that has left is not coming back."""
    monkeypatch.setattr("covey.runtime.network.switchboard.GRACE", 0.1)
