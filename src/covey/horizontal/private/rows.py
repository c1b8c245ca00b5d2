"""A site's rows as a private job reads them. No cell can cause a refusal."""

from dataclasses import replace

import numpy as np

from covey.core.job import Job
from covey.core.wire import Array
from covey.data.schema import Schema
from covey.data.sites import Site
from covey.data.text import column_key
from covey.horizontal.private.survey import open_columns
from covey.learn.table_model import inputs_of


def encode(site: Site, job: Job, schema: Schema) -> tuple[Array, Array, Array]:
    """Every row's inputs and label, and whether that label is of use."""
    target, dtype = column_key(job.table.target), np.float64 if job.boosts else np.float32
    columns = {key: c for key, c in open_columns(site, job.table).items() if key != target}
    with np.errstate(all="ignore"):
        x = inputs_of(job.kind, schema, replace(site.table, columns=columns), dtype)
        y = schema.labels(site.table, dtype)
    return x, y, y >= 0 if schema.target.classes else np.isfinite(y[:, 0])
