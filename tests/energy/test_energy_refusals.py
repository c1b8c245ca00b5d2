"""What the verbs for trained models say to energy jobs and runs."""

import re

import pytest
from forecast_homes import forecast_job, synthetic
from metered import homes, job_for, simulated

import covey
from covey.api.tasks import task_named


@pytest.mark.parametrize("verb", ["tradeoff", "audit"])
@pytest.mark.parametrize("task", ["forecast", "baseline", "anomalies"])
def test_a_job_is_pointed_to_check(task, verb):
    with pytest.raises(covey.UserError, match=f'task = "{task}".*covey check'):
        getattr(covey, verb)(job_for(task))


@pytest.mark.parametrize(
    ("task", "privacy"),
    [("forecast", {}), ("forecast", {"aggregation": "plain"}), ("baseline", {}), ("anomalies", {})],
)
def test_check_has_no_words_for_tables(tmp_path, task, privacy):
    homes().write_parquet(path := tmp_path / "load.parquet")
    job = job_for(task, path, privacy=privacy)
    words = "\n".join(task_named(task).check(job, tmp_path, covey.Watcher()))
    assert "The coordinator learns" in words
    assert not re.search(r"schema|categor|\brows\b", words)


def test_a_forecast_is_pointed_to_its_files(tmp_path):
    run = covey.simulate(
        forecast_job(tmp_path, synthetic(3, days=22)[0]), out=(out := tmp_path / "run")
    )
    for source in (out, out / "model.safetensors"):
        with pytest.raises(covey.UserError, match=r"no model to apply.*forecast\.csv"):
            covey.predict(source, tmp_path / "load_kwh.parquet")
    for source in (out, run):
        with pytest.raises(covey.UserError, match=r"no model to export.*forecast\.csv"):
            covey.export(source, tmp_path / "model.onnx")


def test_a_run_without_a_model_file_is_pointed_to_its_summary(tmp_path):
    simulated("baseline", homes(), tmp_path)
    (summary,) = tmp_path.rglob("summary.json")
    with pytest.raises(covey.UserError, match=r'"baseline" has no model.*summary\.json'):
        covey.export(summary.parent, tmp_path / "model.pt")
