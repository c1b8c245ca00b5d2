import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def shared_data():
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("COVEY_DATA", default)).resolve()
    if not folder.is_dir():
        pytest.skip(f"the reference data is not at {folder}; set COVEY_DATA")
    return folder
