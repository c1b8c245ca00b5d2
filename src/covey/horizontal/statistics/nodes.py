"""The sites' side of a description, with or without noise."""

from collections.abc import Mapping

from covey.core.job import Job
from covey.core.task import Block, Contribution, Query, chunks
from covey.data.sites import Site
from covey.data.text import Notice
from covey.horizontal.statistics.follow import Describing
from covey.horizontal.statistics.noisy_follow import NoisyDescribing

SITES = 4  # in a block; a site's votes on spellings are megabytes


class DescribingNodes:
    def __init__(self, job: Job, count: int, sites: Mapping[int, Site], notice: Notice) -> None:
        """`sites` are those held here, by node, of `count` in all."""
        self.sites, data = sites, job.table
        self.survey = (
            NoisyDescribing(count, data) if job.private else Describing(count, data, None, notice)
        )

    def blocks(self, query: Query, block: Block) -> list[list[int]]:
        return chunks(block.nodes, SITES)

    def contribute(self, query: Query, block: Block) -> Contribution:
        sites = [self.sites[node] for node in block.nodes]
        return Contribution.stack(self.survey.answers(query, block, sites))
