"""A few of the faults that benchmarks/faults.py runs at every step."""

import functools

import pytest
from chaos import HUB, SITES, Consortium, Fault, Point, fill, suffer, unbroken_model


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return functools.cache(lambda model: unbroken_model(tmp_path_factory.mktemp(model), model))


@pytest.mark.parametrize(
    ("model", "fault"),
    [
        ("linear", Fault("kill", HUB, Point("roster", "after"))),
        ("mlp", Fault("kill", HUB, Point("unmask", "after", 2, "train"))),
        ("linear", Fault("kill", "h0", Point("deal key", "after"))),
        ("mlp", Fault("kill", "h3", Point("mask", "after", 2, "train"), long=True)),
        ("linear", Fault("cut", HUB, Point("share", "before", 2), long=True)),
        ("linear", Fault("fill", HUB, Point("history", "after", 2))),
        ("linear", Fault("fill", "h2", Point("unmask", "before", 1))),
    ],
    ids=lambda it: it if isinstance(it, str) else f"{it.kind} {it.victim} at {it.point.step}",
)
def test_a_run_survives(tmp_path, unbroken, model, fault):
    outcome = suffer(tmp_path, model, fault, unbroken(model))
    assert outcome["stopped with a reason"] == (fault.kind == "fill")


def test_a_coordinator_killed_while_writing_its_first_checkpoint_resumes(tmp_path):
    with Consortium(tmp_path, sites=SITES[:3]) as consortium:
        consortium.start_all(coordinator=Point("history", "after", 1))
        consortium.held(HUB).kill()
        scrap = consortium.out / ".tmpAb3dE9"  # as safetensors names its draft
        scrap.write_bytes(b"half")
        assert consortium.status(HUB)["state"] == "interrupted"
        consortium.start(HUB)
        assert consortium.codes() == {0}
        assert consortium.verify()
        assert not scrap.exists()

        _, _, totals = consortium[HUB].reported("accepted")[-2]
        totals["gradient"][0, 0] += 0.01
        with pytest.raises(AssertionError, match="'gradient' is wrong"):
            consortium.verify()


def test_a_coordinator_whose_disk_is_too_full_to_enrol_a_site_stops(tmp_path):
    with Consortium(tmp_path, sites=SITES[:3]) as consortium:
        hub = consortium.start(HUB)
        consortium.until(lambda: hub.says("Waiting for"))
        fill(hub)
        for name in consortium.sites:
            consortium.start(name)
        assert consortium.codes(HUB) == {1}
        assert hub.says("disk")
        consortium.start(HUB)
        assert consortium.codes() == {0}
        assert consortium.verify()
