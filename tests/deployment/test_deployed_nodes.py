"""Clients, personal models, nodes' state and pretrained bases, over real connections."""

import numpy as np
import pytest
import safetensors.torch
import torch
from federating import PATIENCE, Consortium, sites_taking_turns
from support import Heard, Mover, assert_same_weights, hospitals, table_job, tensor_nodes
from torch import nn

import covey
from covey.core.task import TRAIN, Contribution, Query
from covey.runtime.deployment.answers import Answers
from covey.runtime.policy import Policy


def finish(consortium, job, serving=(), **joining):
    served = consortium.serve(job, **dict(serving))
    joins = {name: consortium.join(name, **joining) for name in consortium.data}
    return served.result(PATIENCE), {name: join.result(PATIENCE) for name, join in joins.items()}


@pytest.mark.parametrize("privacy", [{}, {"epsilon": 50}])
def test_clients_join_as_they_are(tmp_path, privacy):
    def clients():
        return {str(n): Mover(float(n), 10 + 30 * n) for n in range(3)}

    job, own = covey.Job(training={"rounds": 3}, privacy=privacy), clients()
    run, joined = finish(Consortium(tmp_path, own), job, {"start": own["0"].get_parameters({})})
    for name, site in joined.items():
        np.testing.assert_equal(site.model, run.model)
        assert site.summary["own_metrics"]["accuracy"] == int(name) / 10
        assert len(own[name].fits) == 3
        assert not list(site.folder.glob("*.answer"))
    if not privacy:
        simulated = covey.simulate(job, clients().values())
        np.testing.assert_equal(run.model, simulated.model)
        assert run.metrics == pytest.approx(simulated.metrics)


def test_an_answer_that_would_not_repeat_outlives_a_restart(tmp_path):
    def compute():
        return Contribution({"w": np.random.default_rng().normal(size=(1, 3))}, np.ones(1), False)

    first, again, later = (Answers(tmp_path).to(Query(TRAIN, r), compute) for r in (1, 1, 2))
    assert first.digest == again.digest != later.digest


@pytest.mark.parametrize("method", ["fedper", "ditto", "finetune"])
def test_each_site_ends_with_its_own_model(tmp_path, method):
    settings = {
        "model": "mlp",
        "training": {"rounds": 3, "lr": 0.1},
        "personal": {"method": method},
    }
    job = table_job(tmp_path, hospitals(3), **settings)
    simulated = covey.simulate(job, out=tmp_path / "simulated")
    with sites_taking_turns():
        run, joined = finish(Consortium(tmp_path, hospitals(3)), job)
    assert run.summary["personal"]["metrics"] == pytest.approx(
        simulated.summary["personal"]["metrics"], abs=0.01
    )
    for name, site in joined.items():
        own = safetensors.torch.load_file(site.folder / "model.safetensors")
        torch.testing.assert_close(own, simulated.personal(name).state_dict(), rtol=0, atol=1e-4)
        assert len(covey.predict(site.folder, tmp_path / f"{name}.csv")) == len(hospitals(3)[name])


def test_scaffold_goes_on_from_every_sites_state_after_all_restart(tmp_path):
    model, nodes = nn.Linear(6, 3), tensor_nodes([40, 64, 90])
    job = covey.Job(model=model, training={"rounds": 5, "lr": 0.1, "algorithm": "scaffold"})
    consortium = Consortium(tmp_path, {str(n): node for n, node in enumerate(nodes)})
    with sites_taking_turns():
        served = consortium.serve(job, watcher=Heard(stop_after=2))
        for party in [*(consortium.join(name, model=model) for name in consortium.data), served]:
            assert party.exception(PATIENCE)
        run, _ = finish(consortium, job, model=model)
    assert_same_weights(run.model, covey.simulate(job, nodes).model, 1e-5)


def pretrained(seed):
    torch.manual_seed(seed)
    base = nn.Sequential(nn.Linear(6, 1200), nn.Linear(1200, 1000)).requires_grad_(False)
    return nn.Sequential(base, nn.Linear(1000, 3))


@pytest.mark.usefixtures("brief_grace")
def test_a_large_frozen_base_is_checked_and_never_sent(tmp_path):
    nodes = {str(n): node for n, node in enumerate(tensor_nodes([20] * 3))}
    job = covey.Job(model=pretrained(0), training={"rounds": 2, "lr": 0.01})
    with sites_taking_turns():
        run, joined = finish(Consortium(tmp_path / "same", nodes), job, model=pretrained(0))
    assert covey.verify(tmp_path / "same/run").cosigners == tuple(nodes)
    for site in joined.values():
        assert_same_weights(site.model, run.model)
        sizes = {path.name: path.stat().st_size for path in site.folder.iterdir()}
        assert (
            max(sizes["offer.bin"], sizes["shared.safetensors"])
            < 20_000
            < sizes["model.safetensors"]
        )
    other = Consortium(tmp_path / "other", nodes)
    served, joins = (
        other.serve(job),
        [other.join(name, model=pretrained(1), wait=2) for name in nodes],
    )
    assert "its frozen weights are not the job's" in str(served.exception(PATIENCE))
    assert any("same pretrained weights" in str(join.exception(PATIENCE)) for join in joins)


def test_an_algorithm_of_ones_own_needs_each_sites_consent():
    job = covey.Job(data={"target": "sick"}, training={"algorithm": "uninvited:Code"})
    with pytest.raises(covey.UserError, match="add it to algorithms"):
        Policy().check("a", job)
