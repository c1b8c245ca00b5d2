"""Who is summed with whom. Every party works this out alone, from the manifest.

Nodes enter and leave sums in fixed pairs, because sums over changing cohorts form a linear
system that would isolate one node (So et al. 2021, "Securing Secure Aggregation").
"""

import hashlib
import heapq
import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from pydantic import BaseModel

from covey.core.errors import UserError, listing, require
from covey.core.job import Job
from covey.core.sections import AIDED, Privacy
from covey.core.task import TRAIN, Query

STEPS = 8  # that a question outside training may take, however few the job's rounds
BUFFER = 10  # nodes, unless the job says otherwise or has few
AGES = 10  # the oldest update that counts, as a multiple of the usual age
SMALL_GROUP, FEWEST_GROUPS = 4, 3  # under a robust rule
MOMENTS = ("means", "spreads")  # the statistics that such a rule guards
MOST_ENUMERATED = 12
ROOMY = 128  # nodes whose peaks a ring of 32 bits has room for, and still keeps its precision
Unit = tuple[int, ...]  # a pair, the one triple, or a single node where pairs are off
Branch = tuple[str, ...]  # the edges between the root and a node, the highest first


class Buffered(BaseModel):
    """In the header of a buffered round."""

    bases: dict[int, int]  # by node: the round whose model it trained from
    log: dict[int, str]  # by such a round: the digest of its query


@dataclass(frozen=True)
class Manifest:
    """What each site's operator approves. A node is known by its place in `names`."""

    job: Job
    names: tuple[str, ...]
    randomness: bytes
    public_keys: tuple[bytes, ...] = ()  # none where masks are skipped
    # Of a horizontal job that needs one. It is no node, and a link knows it as `len(names)`.
    collaborator: str | None = None
    collaborator_key: bytes = b""
    branches: tuple[Branch, ...] = ()  # in a tree, each node's

    def branch(self, node: int) -> Branch:
        return self.branches[node] if self.branches else ()

    def waiting(self, deadline: float) -> "Manifest":
        """For a party that leads others. The deadline is not in the job that sites are offered."""
        training = self.job.training.model_copy(update={"deadline": deadline})
        return replace(self, job=self.job.model_copy(update={"training": training}))

    @property
    def parties(self) -> tuple[str, ...]:
        return (*self.names, self.collaborator) if self.collaborator else self.names

    @property
    def roster(self) -> dict[str, bytes]:
        keys = (*self.public_keys, self.collaborator_key) if self.collaborator else self.public_keys
        return dict(zip(self.parties, keys, strict=True))

    @cached_property
    def digest(self) -> bytes:
        fields = [self.job.digest(), self.randomness, *self.public_keys]
        fields += [self.collaborator_key] if self.collaborator else []
        tree = [self.branches] if self.branches else []
        listed = json.dumps([self.parties, [field.hex() for field in fields], *tree])
        return hashlib.sha256(listed.encode()).digest()


@dataclass(frozen=True)
class Group:
    units: tuple[Unit, ...]
    colluders: int
    threshold: int  # nodes whose signatures and shares unmask a sum
    fewest: int  # nodes that a sum must count
    wraps: bool = False  # see `Encoding`

    @cached_property
    def members(self) -> tuple[int, ...]:
        return tuple(node for unit in self.units for node in unit)

    @cached_property
    def everyone(self) -> frozenset[int]:
        return frozenset(self.members)

    def check_counted(self, counted: frozenset[int], query: Query) -> None:
        """The rules on whom a sum may count."""
        require(counted <= self.everyone, "a counted node is not in the round's cohort")
        require(self.whole(counted) == counted, "a node is counted without its mate")
        require(len(counted) >= self.fewest, "too few nodes would be summed")
        require(query.sampled or counted == self.everyone, "this sum must count every node")

    def whole(self, present: Collection[int]) -> frozenset[int]:
        """Those of `present` whose mates are present too."""
        if not (gone := self.everyone.difference(present)):
            return self.everyone
        return frozenset(node for unit in self.units if gone.isdisjoint(unit) for node in unit)


def needs_collaborator(job: Job) -> bool:
    """For its sums. A vertical job has none, and casts its own parties."""
    return not job.vertical and job.privacy.aggregation in AIDED


def buffer_sizes(job: Job, nodes: int) -> tuple[int, int, int]:
    """How many train at once, how many make a buffer, and the most rounds that an update ages."""
    training, fewest = job.training, job.privacy.min_nodes * (job.aggregation != "plain")
    active = min(job.cohort or nodes, nodes)
    buffer = training.buffer or max(min(BUFFER, active // 2), fewest, 1)
    if not fewest <= buffer <= active:
        raise UserError(
            f"training.buffer must be from {max(fewest, 1)} to the {active} sites that train at "
            "once."
        )
    oldest = AGES * math.ceil(active / buffer) if training.staleness is None else training.staleness
    return active, buffer, oldest


def turns_of(job: Job, nodes: int, rounds: int) -> int:
    """The most of a private job's first `rounds` that any node takes part in."""
    return -(-rounds // _cohorts(job, nodes))


def _cohorts(job: Job, nodes: int) -> int:
    return max(nodes // (job.cohort or nodes), 1)


class Plan:
    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self._privacy = privacy = manifest.job.privacy
        self._hidden, self._aided = privacy.aggregation != "plain", needs_collaborator(manifest.job)
        if self._hidden:
            self._check_size()
        pools: dict[Branch, list[int]] = {}
        for node in self._shuffle("pairs", len(manifest.names)):
            pools.setdefault(manifest.branch(node), []).append(node)
        # A site is summed only with those under the same edge.
        self._pools = {branch: self._paired(branch, pools[branch]) for branch in sorted(pools)}
        self.units = [unit for pool in self._pools.values() for unit in pool]
        self._whole = {branch: self._split(pool) for branch, pool in self._pools.items()}
        self.everyone = [group for groups in self._whole.values() for group in groups]
        self.branches = list(self._pools)
        if manifest.branches and manifest.job.private:  # the last cohort of a lap is the smallest
            cohorts = _cohorts(manifest.job, len(self.units))
            for pool in self._pools.values():
                self._group(pool[cohorts - 1 :: cohorts])
        self.small = self._small_groups() if self._is_watched() else []

    def groups(self, query: Query, under: Branch | None = None) -> list[Group]:
        """With `under`, only those of the sites that this edge leads itself."""
        job, training = self.manifest.job, self.manifest.job.training
        if not query.sampled:
            require(query.round <= max(job.rounds, STEPS), "the round is not one of the job's")
            return self.small if self.guards(query) else self._all(under)
        most = job.rounds * training.edge_rounds
        require(1 <= query.round <= most, "the round is not one of the job's")
        if training.topology == "buffered":
            return self._split(self._buffer(query.parsed(Buffered).bases))
        if job.mixes and "peer" in query.header:
            require(
                query.header["peer"] in range(len(self.manifest.names)), "there is no such peer"
            )
            return [Group(((query.header["peer"],),), colluders=0, threshold=1, fewest=1)]
        if job.cohort is None or job.cohort >= len(self.manifest.names):
            return self.small or self._all(under)
        if self.small:
            return self._sampled_groups(query.round)
        if job.trust.contributions:  # a score is checked within its group, so none may stray
            return [self._group(self._sampled(list(g.units), query.round)) for g in self.everyone]
        pools = self._pools.values() if under is None else [self._pools[under]]
        sample = self._in_rotation if job.private else self._sampled
        return [group for pool in pools for group in self._split(sample(pool, query.round))]

    def usual_groups(self) -> list[Group]:
        """Those of a typical round of training."""
        job = self.manifest.job
        if job.training.topology != "buffered":
            return self.groups(Query(TRAIN, 1))
        return self._split(self._sampled(self.units, 1, buffer_sizes(job, len(self.unit_of))[1]))

    def guards(self, query: Query) -> bool:
        """Whether a robust rule compares the small groups' totals for this query."""
        job = self.manifest.job
        scores = query.name == "evaluate" and job.data and not job.private
        return bool(job.rule and (query.sampled or query.name in (*MOMENTS, "norms") or scores))

    def _is_watched(self) -> bool:
        job = self.manifest.job
        if job.trust.contributions == "exact" and len(self.manifest.names) > MOST_ENUMERATED:
            raise UserError(
                f"trust.contributions = 'exact' tries every subset, of at most {MOST_ENUMERATED} "
                "sites. Set it to true."
            )
        return bool(job.rule or job.trust.contributions == "exact")

    def _small_groups(self) -> list[Group]:
        """Fixed for the job. Each is as small as hiding allows, unless the job sets a size."""
        job, privacy = self.manifest.job, self._privacy
        size = (
            max(SMALL_GROUP, privacy.min_nodes, (privacy.colluders or 1) + 2) if self._hidden else 1
        )
        size = privacy.group if self._hidden and privacy.group != Privacy().group else size
        each = -(-size // len(self.units[0]))
        count = len(self.units) // each
        sampled = min(count, -(-(job.cohort or len(self.manifest.names)) // size))
        if job.rule and sampled < FEWEST_GROUPS:
            raise UserError(
                f"trust.robust compares at least {FEWEST_GROUPS} groups of {size}, so a round "
                f"needs {FEWEST_GROUPS * size} sites. With fewer, use privacy.aggregation = "
                "'shared', where each site proves that its update is bounded."
            )
        return [self._group(self.units[group::count]) for group in range(count)]

    def _sampled_groups(self, round: int) -> list[Group]:
        job, groups = self.manifest.job, self.small
        if job.private:
            lap, place = divmod(round - 1, cohorts := _cohorts(job, len(self.manifest.names)))
            return [groups[i] for i in self._shuffle(f"lap {lap}", len(groups))[place::cohorts]]
        count = math.ceil((job.cohort or 0) * len(groups) / len(self.manifest.names))
        return [groups[i] for i in self._shuffle(f"round {round}", len(groups))[:count]]

    def _all(self, under: Branch | None) -> list[Group]:
        return self.everyone if under is None else self._whole[under]

    def _paired(self, branch: Branch, order: list[int]) -> list[Unit]:
        if self._hidden and len(order) < self._privacy.min_nodes:
            raise UserError(
                f"{repr(branch[-1]) if branch else 'The root'} leads {len(order)} sites itself, "
                f"and a sum needs {self._privacy.min_nodes}. Move sites between edges."
            )
        if not (self._hidden and self._privacy.pairs and not self.manifest.job.private):
            return [(node,) for node in order]
        units: list[Unit] = list(zip(order[::2], order[1::2], strict=False))
        if len(order) % 2:
            units[-1] += (order[-1],)
        return units

    def _sampled(self, pool: list[Unit], round: int, count: int = 0) -> list[Unit]:
        """Each edge gives its share of the cohort, and at least enough to hide in."""
        wanted = count or (self.manifest.job.cohort or 0) * len(pool) / len(self.units)
        colluders = (self._privacy.colluders or 0) * bool(self.manifest.branches)
        least = max(self._privacy.min_nodes, colluders + 2) * self._hidden
        wanted, cohort, size = max(wanted, least), [], 0
        for index in self._shuffle(f"round {round}", len(pool)):
            if size >= wanted:
                break
            cohort.append(pool[index])
            size += len(pool[index])
        return cohort

    def _buffer(self, bases: Mapping[int, int]) -> list[Unit]:
        """The coordinator names those that are ready, and may name only whole pairs.

        Mates share a base, or it could give one of them a model on which its update vanishes.
        """
        units = sorted({self.unit_of.get(node, ()) for node in bases})
        require(all(units) and sum(map(len, units)) == len(bases), "a node is without its mate")
        alike = all(bases[node] == bases[unit[0]] for unit in units for node in unit)
        require(alike, "mates have trained from different models")
        full = buffer_sizes(self.manifest.job, len(self.manifest.names))[1]
        require(len(bases) >= full, "too few are ready")
        return units

    @cached_property
    def unit_of(self) -> dict[int, Unit]:
        return {node: unit for unit in self.units for node in unit}

    def turns(self, rounds: int) -> int:
        return turns_of(self.manifest.job, len(self.manifest.names), rounds)

    def _in_rotation(self, pool: list[Unit], round: int) -> list[Unit]:
        """Every turn spends privacy, so no node takes another before all have had theirs."""
        cohorts = _cohorts(self.manifest.job, len(self.units))
        lap, place = divmod(round - 1, cohorts)
        return [pool[i] for i in self._shuffle(f"lap {lap}", len(pool))[place::cohorts]]

    def _shuffle(self, purpose: str, count: int) -> list[int]:
        # A hash, since NumPy's shuffles may differ between the versions that sites run.
        stream = hashlib.shake_256(self.manifest.randomness + purpose.encode())
        order: list[int] = np.frombuffer(stream.digest(8 * count), "<u8").argsort().tolist()
        return order

    def _split(self, units: list[Unit]) -> list[Group]:
        """The fewest groups that keep within `group`, of even size."""
        most = self.manifest.job.group
        units = sorted(units, key=len, reverse=True)
        if not units:
            return []
        if self._aided:  # nodes never meet, so a larger group costs them nothing
            return [self._group(units)]
        for count in range(-(-sum(map(len, units)) // most), len(units) + 1):
            hands: list[list[Unit]] = [[] for _ in range(count)]
            sizes = [(0, hand) for hand in range(count)]  # a heap: the smallest gets the next unit
            for unit in units:
                size, hand = sizes[0]
                hands[hand].append(unit)
                heapq.heapreplace(sizes, (size + len(unit), hand))
            if max(sizes)[0] <= most:
                return [self._group(hand) for hand in hands]
        raise UserError(f"privacy.group = {most} cannot hold a triple of sites. Raise it.")

    def _group(self, units: list[Unit]) -> Group:
        if not self._hidden:
            return Group(tuple(units), colluders=0, threshold=1, fewest=1)
        privacy, size = self._privacy, sum(map(len, units))
        one_in = 3 if self.manifest.job.preset == "heavy" else 10
        colluders = max(privacy.colluders or 1, size // one_in)
        honest = 1 if privacy.min_nodes == 2 else 2
        fewest = max(privacy.min_nodes, colluders + honest)
        if self.manifest.job.private and self.manifest.job.noise == "distributed":
            fewest = max(fewest, math.ceil(round(privacy.survivors * size, 6)))
        if size < fewest:
            raise UserError(
                f"A group of {size} sites is too small: a sum needs {fewest}. Raise "
                f"{'privacy.group or ' * (not self._aided)}training.cohort, or lower "
                "privacy.colluders or privacy.min_nodes."
            )
        if self._aided:
            return Group(tuple(units), colluders, 1, fewest, wraps=size > ROOMY)
        return Group(tuple(units), colluders, (size + colluders) // 2 + 1, fewest)

    def _check_size(self) -> None:
        names, cohort = self.manifest.names, self.manifest.job.cohort
        fewest = self._privacy.min_nodes
        if len(names) == 1:
            raise UserError(
                f"There is one site, {names[0]!r}, and no other to hide it among. Give data.files "
                "one file a site, or name the column that tells sites apart in data.site_column."
            )
        if len(names) == 2 and fewest == 3:
            raise UserError(
                f"There are two sites, {listing(names)}. Each could subtract its own update from "
                "the sum and see the other's. Add a third site or, if both consent, set "
                "min_nodes = 2 under [privacy]."
            )
        if len(names) < fewest:
            raise UserError(
                f"privacy.min_nodes is {fewest}, but there are {len(names)} sites. Give each site "
                "a file or, when deployed, `covey invite` it first."
            )
        if cohort is not None and cohort < fewest:
            raise UserError(
                f"training.cohort = {cohort} is too few to hide in. Raise it to at least {fewest}."
            )
