"""The coordinator's side of contributions‡.

The midpoint score is the Shapley value of the round's game v(S) = L(w) − L(w + Σ uᵢ over S), to
second order. A group's revealed totals must add up to what its sums imply, so a node cannot claim
more unless a mate gives up as much.
"""

import copy
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from covey.aggregate.sum import Sum, Total
from covey.aggregate.trust.credit import COMMIT, CREDIT, REVEAL, commitment
from covey.aggregate.trust.robust import WEIGHT
from covey.aggregate.trust.shared_books import SharedBooks
from covey.core.checkpoint import Checkpoint
from covey.core.errors import DivergedError, listing
from covey.core.task import Query, Watcher
from covey.core.wire import Array, Arrays

TOLERANCE = 1e-4  # of |total| · |gradient|: the rounding of the sums, with room to spare
MISSES = 0.1  # of its rounds, that a node may leave between its update and its score
OPENING_BYTES = 40


class Validation(Protocol):
    def gradient(self, weights: Arrays, round: int) -> Arrays:
        """Of the mean loss, by trainable parameter."""

    def loss(self, weights: Arrays) -> float: ...


@dataclass(frozen=True)
class Paymaster:
    sums: Sum
    state: Checkpoint
    watcher: Watcher

    @property
    def _books(self) -> Arrays:
        """By node: the most that it could have scored, and its exact value. By group: the rest."""
        nodes, groups = len(self.sums.plan.manifest.names), len(self._groups)
        sizes = dict.fromkeys(("turns", "missed", "most", "exact"), nodes)
        sizes |= {"implied": groups, "slack": groups}
        return self.state.arrays.setdefault(
            "books", {n: np.zeros(size) for n, size in sizes.items()}
        )

    @property
    def _groups(self) -> list[tuple[int, ...]]:
        return [group.members for group in self.sums.plan.small or self.sums.plan.everyone]

    def credit(
        self, weights: Arrays, totals: Sequence[Total], step: Arrays, bound: float, shares: Array
    ) -> None:
        """`step` is the round's mean update, and `shares` are the nodes' weights."""
        mass = sum(float(total.parts.get(WEIGHT, len(total.counted))) for total in totals)
        midpoint = weights | {
            n: (weights[n] + change / 2).astype(weights[n].dtype) for n, change in step.items()
        }
        gradient = {
            n: g / mass
            for n, g in self.sums.validation.gradient(midpoint, self.state.round).items()
        }
        if not math.isfinite(length := _norm(gradient)):
            return
        if held := totals[0].held:  # a proved sum has one group
            SharedBooks(self.sums, self.state, self.watcher).credit(held, gradient)
            return
        counted = sorted(frozenset().union(*(total.counted for total in totals)))
        told = self.sums.ask(
            Query(CREDIT, self.state.round, arrays=gradient), counted, patient=False
        )
        books = self._books
        places = {node: g for g, nodes in enumerate(self._groups) for node in nodes}
        for total in totals:
            group, nodes = places[min(total.counted)], list(total.counted)
            if silent := list(total.counted - told.keys()):
                self._void(group)
                books["missed"][silent] += 1
                self.watcher.notice(
                    f"Round {self.state.round} earns {self._sites(nodes)} nothing: "
                    f"{self._sites(silent)} left before it was scored."
                )
                continue
            own = {name: total.parts[name] for name in gradient}
            books["implied"][group] -= sum(
                float(np.vdot(own[n].astype(np.float64), g)) for n, g in gradient.items()
            )
            # A node that oversteps the bound must not gain room to lie in.
            longest = min(_norm(own), bound * shares[nodes].sum())
            books["slack"][group] += TOLERANCE * longest * length
            books["turns"][nodes] += 1
            books["most"][nodes] += min(bound * length, 1e300) * shares[nodes]
        if self.sums.plan.manifest.job.trust.contributions == "exact":
            updates = [{name: total.parts[name] / mass for name in gradient} for total in totals]
            books["exact"][[min(total.counted) for total in totals]] += self._shapley(
                weights, updates
            )

    @contextmanager
    def unless_wrecked(self) -> Iterator[None]:
        """Around a round. One that is undone earns nothing."""
        stores: tuple[dict[str, Any], ...] = (self.state.arrays, self.state.notes)
        before = [copy.deepcopy(store.get("books")) for store in stores]
        try:
            yield
        except DivergedError:
            for store, books in zip(stores, before, strict=True):
                store.pop("books", None)
                store |= {"books": books} if books else {}
            for group in range(len(self._groups)):
                self._void(group)
            raise

    def settle(self) -> dict[str, Any]:
        """The summary's entry. All of a group have committed before any of it reveals."""
        if self.sums.plan.manifest.job.proves:
            return SharedBooks(self.sums, self.state, self.watcher).settle()
        books, names = self._books, self.sums.plan.manifest.names
        scores, withheld = np.zeros(len(names)), dict[str, str]()
        for group, members in enumerate(self._groups):
            nodes = [node for node in members if books["turns"][node]]
            terms = {"void": self.state.notes.get("void", {}).get(str(group), [])}
            promised = self.sums.ask(Query(COMMIT, header=terms), nodes, patient=True)
            opened = (
                self.sums.ask(Query(REVEAL, header=terms), nodes, True)
                if len(promised) == len(nodes)
                else {}
            )
            claims = {
                n: claim for n in opened if (claim := _claim(promised[n], opened[n])) is not None
            }
            scores[list(claims)] = list(claims.values())
            if silent := [node for node in nodes if node not in (claims if opened else promised)]:
                why = f"{self._sites(silent)} revealed no total"
            elif abs(sum(claims.values()) - books["implied"][group]) > books["slack"][group]:
                why = "the totals do not add up to what the group's sums imply"
            else:
                continue
            self.watcher.notice(f"The pay of {self._sites(members)} is withheld: {why}.")
            withheld |= {names[node]: why for node in members}
        faults = {
            "no update within the bound could score so much": scores
            > books["most"] * (1 + TOLERANCE),
            # It sees each gradient first, so it could shun the rounds in which it did harm.
            "it left too many rounds unscored": books["missed"]
            > np.maximum(1, MISSES * books["turns"]),
        }
        for why, faulty in faults.items():
            if flagged := np.flatnonzero(faulty).tolist():
                self.watcher.notice(f"The pay of {self._sites(flagged)} is withheld: {why}.")
                withheld |= {names[node]: why for node in flagged}
        found: dict[str, Any] = {
            "scores": dict(zip(names, scores.tolist(), strict=True)),
            "withheld": withheld,
        }
        if self.sums.plan.manifest.job.trust.contributions == "exact":
            found["exact"] = dict(zip(names, books["exact"].tolist(), strict=True))
        return found

    def _void(self, group: int) -> None:
        self.state.notes.setdefault("void", {}).setdefault(str(group), []).append(self.state.round)

    def _shapley(self, weights: Arrays, updates: Sequence[Arrays]) -> Array:
        count, values = len(updates), np.zeros(len(updates))
        for inside in itertools.product((False, True), repeat=count):
            chosen = list(itertools.compress(updates, inside))
            moved = {
                n: (weights[n] + sum(u[n] for u in chosen)).astype(weights[n].dtype)
                for n in updates[0]
            }
            worth, size = -self.sums.validation.loss(weights | moved), len(chosen)
            joined = 1 / (count * math.comb(count - 1, size - 1)) if size else 0
            left = 1 / (count * math.comb(count - 1, size)) if size < count else 0
            values += worth * np.where(inside, joined, -left)
        return values

    def _sites(self, nodes: Sequence[int]) -> str:
        return listing([self.sums.plan.manifest.names[node] for node in sorted(nodes)])


def _claim(promised: Arrays, opened: Arrays) -> float | None:
    opening = opened.get(REVEAL, np.zeros(0)).tobytes()
    kept = promised.get(COMMIT, np.zeros(0)).tobytes() == commitment(
        np.frombuffer(opening, np.uint8)
    )
    if len(opening) != OPENING_BYTES or not kept:
        return None
    total = float(np.frombuffer(opening, "<f8", 1)[0])
    return total if math.isfinite(total) else None


def _norm(arrays: Arrays) -> float:
    return math.sqrt(
        sum(float(np.square(array, dtype=np.float64).sum()) for array in arrays.values())
    )
