"""The guide's app gives what Flower's strategies would, and Flower's habits are explained."""

import re
from pathlib import Path

import numpy as np
import pytest
from support import Mover

import covey

GUIDE = (Path(__file__).parents[1] / "docs" / "flower.md").read_text("utf-8")


@pytest.fixture(scope="module")
def app():
    exec(re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)[0], names := {})
    return names


def by_hand(app, rate=1.0, momentum=0.0):
    """Flower's FedAvgM, which at these defaults is its FedAvg."""
    weights, velocity = app["start"], [0, 0]
    for _ in range(5):
        fits = [client.fit(weights, app["job"].training.config) for client in app["clients"]]
        means = [np.average([fit[0][i] for fit in fits], 0, app["sizes"]) for i in range(2)]
        velocity = [momentum * v + w - m for v, w, m in zip(velocity, weights, means, strict=True)]
        weights = [w - rate * v for w, v in zip(weights, velocity, strict=True)]
    return np.concatenate(weights, None)


def test_the_guides_app_is_fedavg(app):
    np.testing.assert_allclose(np.concatenate(app["run"].model, None), by_hand(app), atol=1e-5)
    assert app["run"].metrics["accuracy"] > 0.9


def test_server_momentum_carries_over_by_its_two_settings(app):
    training = {"algorithm": "fedavgm", "server_lr": 0.8, "beta1": 0.5}
    job = covey.Job(training=app["job"].training.model_dump(exclude_unset=True) | training)
    found = np.concatenate(covey.simulate(job, app["clients"], start=app["start"]).model, None)
    np.testing.assert_allclose(found, by_hand(app, 0.8, 0.5), atol=1e-5)


def test_a_client_fn_is_explained():
    with pytest.raises(covey.UserError, match="once for each node"):
        covey.simulate(covey.Job(), lambda context: Mover(1.0, 10))


def test_an_evaluate_fn_is_explained_before_any_training():
    with pytest.raises(covey.UserError, match="evaluate_fn"):
        covey.simulate(covey.Job(), [None] * 3, test=lambda server_round, parameters, config: None)
