"""The coordinator's side of a deployed job."""

import hashlib
from pathlib import Path

from covey.api.nodes import node_task
from covey.api.offer import make_offer
from covey.api.run import Run, recording
from covey.api.sides import Served
from covey.api.tables import ServedTables, table_task
from covey.api.tasks import task_named
from covey.core.errors import UserError
from covey.core.job import Job
from covey.core.sections import Simulation
from covey.core.task import Watcher
from covey.runtime.deployment.coordinator import Coordinator, Options
from covey.runtime.run_folder import stored_inputs

# Of a summary: what sites told the coordinator, and not each other.
BY_NAME = ("deliveries", "contributions", "refused")


def serve_job(
    federation: Path,
    job: Job,
    folder: Path,
    out: Path,
    test: object,
    start: object,
    options: Options,
    watcher: Watcher,
) -> Run:
    job = job.model_copy(update={"simulation": Simulation()})
    served: Served
    nodes = None
    if not job.data and job.task == "horizontal":
        served = nodes = node_task(job, test, start)
    elif test is not None or start is not None:
        raise UserError("`test` and `start` go with Python nodes. Sites score their own data.")
    elif task := task_named(job.task):
        served = task.served(job, folder, watcher)
    else:
        served = ServedTables(table_task(job, folder, watcher))
    if job.training.fanout:
        watcher.notice("training.fanout shapes a simulation. Here, the tree is that of the edges.")
    if test is not None and job.training.topology == "gossip":
        raise UserError("In gossip no coordinator is left to score `test`. Give it to the peers.")
    attached = served.describe(stored_inputs(out).get("attached"))
    inputs = served.hash_inputs() | {"attached": hashlib.sha256(attached).hexdigest()}
    offer = make_offer(job, attached)
    with (
        recording(job, out, lambda: inputs, True, watcher) as record,
        Coordinator(federation, out, record, offer, inputs, options, watcher) as coordinator,
    ):
        sums = coordinator.enlist(job)
        if job.training.topology == "gossip":
            coordinator.introduce(sums.plan.manifest, nodes.first() if nodes else {})
            watcher.inform(
                "The peers go on by themselves. Each will have the model in its own home."
            )
            return Run({}, [], None, lambda: None)
        if not record.checkpoint.done:
            served.lead(sums, record, coordinator)
        run, model = served.finish(record, len(sums.plan.manifest.names))
        shared = {key: value for key, value in run.summary.items() if key not in BY_NAME}
        coordinator.deliver(model, shared, job.training.deadline)
    return run
