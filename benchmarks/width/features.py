"""The table. A new feature is a line of FEATURES."""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks.width import baselines as pooled
from benchmarks.width import verbs
from benchmarks.width.inputs import AGENTS, MANY_SITES, METERS, NETWORK, PARTIES, TABLES, Inputs


class Feature(NamedTuple):
    inputs: Inputs
    job: dict  # beside the lines that name the inputs
    baseline: Callable | dict  # a pooled script, or the job to simulate or serve in its place
    verb: verbs.Verb = verbs.SIMULATE
    sites: int = 3


MLP = {"model.kind": "mlp", "training.rounds": 5}
TREES = {"model.kind": "trees", "training.rounds": 20}
FEDAVG = {"training.algorithm": "fedavg", "training.rounds": 10}
PLAIN = {"privacy.aggregation": "plain"}
SCORED = FEDAVG | {"trust.contributions": True}

FEATURES = {
    "linear": Feature(TABLES, {}, pooled.logistic),
    "mlp": Feature(TABLES, MLP, pooled.torch_loop),
    "trees": Feature(TABLES, TREES, pooled.boosting),
    "module": Feature(TABLES, MLP | {"model.kind": "own_net:make"}, pooled.torch_loop),
    "private": Feature(TABLES, {"privacy.epsilon": 4}, {}),
    "masked": Feature(TABLES, {}, PLAIN, verbs.FULL_PROTOCOL),
    "shared": Feature(TABLES, {"privacy.aggregation": "shared"}, PLAIN, verbs.FULL_PROTOCOL),
    "paillier": Feature(TABLES, {"privacy.aggregation": "paillier"}, PLAIN, verbs.FULL_PROTOCOL),
    "compression": Feature(TABLES, MLP | {"compression.bits": 8, "compression.keep": 0.25}, MLP),
    "robust": Feature(TABLES, FEDAVG | {"trust.robust": True}, FEDAVG, sites=12),
    "contributions": Feature(TABLES, MLP | {"trust.contributions": True}, MLP),
    "buffered": Feature(TABLES, FEDAVG | {"training.topology": "buffered"}, FEDAVG, sites=6),
    "tree": Feature(TABLES, FEDAVG | {"training.topology": "tree"}, FEDAVG, sites=6),
    "gossip": Feature(TABLES, MLP | {"training.topology": "gossip"}, MLP),
    "describe": Feature(TABLES, {}, pooled.statistics, verbs.DESCRIBE),
    "align": Feature(PARTIES, {}, pooled.intersection, verbs.ALIGN),
    "vertical-linear": Feature(PARTIES, {}, pooled.logistic),
    "vertical-trees": Feature(PARTIES, TREES | {"training.rounds": 5}, pooled.boosting),
    "split": Feature(PARTIES, MLP | {"training.rounds": 3}, pooled.torch_loop),
    "transfer": Feature(PARTIES, {"task": "transfer"}, pooled.distilling),
    "reinforce": Feature(AGENTS, {}, pooled.ppo),
    "forecast": Feature(METERS, {"task": "forecast"}, pooled.ridge),
    "baseline": Feature(METERS, {"task": "baseline"}, pooled.reference_days),
    "anomalies": Feature(METERS, {"task": "anomalies"}, pooled.daily_scores),
    "dispatch": Feature(METERS, {"task": "dispatch"}, pooled.linear_programme),
    "meters": Feature(METERS, {}, pooled.meter_import, verbs.METERS),
    "predict": Feature(TABLES, {}, pooled.predictions, verbs.PREDICT),
    "vertical-predict": Feature(PARTIES, {}, pooled.predictions, verbs.PREDICT_JOINTLY),
    "export": Feature(NETWORK, MLP, pooled.onnx_graph, verbs.EXPORT),
    "check": Feature(TABLES, {}, pooled.survey, verbs.CHECK),
    "verify": Feature(MANY_SITES, SCORED, pooled.hashes, verbs.VERIFY),
    "settle": Feature(MANY_SITES, SCORED, pooled.pro_rata, verbs.SETTLE),
    "audit": Feature(TABLES, {}, {}, verbs.AUDIT),
    "tradeoff": Feature(TABLES, {}, {}, verbs.TRADEOFF),
}
