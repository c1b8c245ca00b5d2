"""A site's rows as trees read them: raw values, with each row's weight."""

from dataclasses import dataclass

import numpy as np

from covey.core.job import Job
from covey.core.wire import Array
from covey.data.schema import Schema
from covey.data.sites import Site
from covey.data.units import unit_weights
from covey.horizontal.private.rows import encode
from covey.horizontal.table_nodes import Prepared, prepare


@dataclass(frozen=True)
class SiteRows:
    prepared: Prepared
    weights: Array  # of the rows that train
    held_weights: Array


def site_rows(site: Site, job: Job, schema: Schema) -> SiteRows:
    """Under noise, the weights of each unit's rows add up to 1."""
    if not job.private:
        rows = prepare(site, job.table, schema, np.float64, job.kind)
        return SiteRows(rows, *(np.ones(len(y)) for _, y in rows))
    x, y, usable = encode(site, job, schema)
    weights = (unit_weights(site, usable & rows) for rows in (~site.held_out, site.held_out))
    return SiteRows(Prepared.of(x, y, usable, site.held_out), *weights)
