"""A site that dies with a description stored, and before saying so, finds it again."""

from contextlib import closing

from federating import PATIENCE, Consortium
from support import hospitals

import covey
from covey.api import attendance
from covey.runtime.deployment.attendant import UNREPORTED
from covey.runtime.deployment.home import STATE
from covey.runtime.deployment.state import Notes


def test_a_stored_description_is_reported_without_a_coordinator(tmp_path, monkeypatch):
    monkeypatch.setattr(attendance, "RECEIPT_SECONDS", 0.1)
    consortium = Consortium(tmp_path, hospitals(3, 30))
    before = consortium.run(covey.Job(task="describe"))[1]["h0"]
    with closing(Notes(consortium.home("h0") / STATE)) as notes:
        notes[UNREPORTED] = before.folder.name
    assert consortium.join("h0").result(PATIENCE) == before
