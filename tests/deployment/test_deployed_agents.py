"""Agents with their own environments, over real connections."""

import numpy as np
import pytest
from federating import PATIENCE, Consortium
from support import Heard

import covey
from covey.runtime.policy import Policy

LENGTHS = {"0": 0.3, "1": 0.5, "2": 0.9}


def poles(folder, **options):
    for name, length in LENGTHS.items():
        (folder / f"{name}.toml").write_text(f"length = {length}\n")
    return Consortium(folder, {name: folder / f"{name}.toml" for name in LENGTHS}, **options)


def cart_poles(each=(), **job):
    environment = {"name": "CartPole-v1", "steps": 40, "passes": 2, "each": each}
    return covey.Job(task="reinforce", environment=environment, training={"rounds": 3}, **job)


def test_after_all_restart_they_end_with_the_simulated_policy(tmp_path):
    consortium = poles(tmp_path)
    served = consortium.serve(cart_poles(), watcher=Heard(stop_after=1))
    for party in [*map(consortium.join, LENGTHS), served]:
        assert party.exception(PATIENCE)
    run, joined = consortium.run(cart_poles())
    simulated = covey.simulate(cart_poles([{"length": n} for n in LENGTHS.values()]))
    assert run.metrics == pytest.approx(simulated.metrics)
    for name, weights in simulated.model.weights.items():
        np.testing.assert_allclose(run.model.weights[name], weights, atol=1e-4)
    for site in joined.values():
        np.testing.assert_equal(covey.Actor.load(site.folder).weights, run.model.weights)
        assert site.summary["own_metrics"]["return"] > 5


def test_with_a_collaborator_and_noise(tmp_path):
    job = cart_poles(privacy={"aggregation": "shared", "epsilon": 8})
    run, joined = poles(tmp_path, collaborators=["aide"]).run(job)
    assert run.summary["privacy"]["epsilon"] <= 8
    np.testing.assert_equal(joined["0"].model.weights, run.model.weights)


@pytest.mark.usefixtures("brief_grace")
def test_a_sites_faulty_option_stays_with_it(tmp_path):
    consortium = poles(tmp_path)
    (tmp_path / "2.toml").write_text("secret_recipe = 1\n")
    served = consortium.serve(cart_poles())
    joins = [consortium.join(name, wait=2) for name in LENGTHS]
    told = str(served.exception(PATIENCE))
    assert "cannot build the job's environment" in told
    assert "secret_recipe" not in told
    assert "no option 'secret_recipe'" in [str(join.exception(PATIENCE)) for join in joins][2]


def test_an_id_that_imports_code_needs_each_sites_consent():
    job = covey.Job(task="reinforce", environment={"name": "uninvited:Thing-v0"})
    with pytest.raises(covey.UserError, match="add it to models"):
        Policy(tasks=["reinforce"]).check("a", job)
