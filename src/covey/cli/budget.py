"""What `covey budget` prints."""

import json
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from covey.core.errors import UserError
from covey.privacy.budget import Charge
from covey.report.terminal import Terminal
from covey.runtime.deployment.allowance import budget_of
from covey.runtime.deployment.home import POLICY, STATE
from covey.runtime.deployment.state import Notes
from covey.runtime.policy import Policy


def show_budget(home: Path, as_json: bool) -> None:
    if not ((home / STATE).is_file() and (home / POLICY).is_file()):
        raise UserError(
            f"{home} is not a site's home. Name the folder that `covey join` was given."
        )
    with closing(Notes(home / STATE)) as notes:
        charges, policy = budget_of(home, notes).charges(), Policy.read(home / POLICY)
    names = dict.fromkeys([policy.dataset, *(charge.dataset for charge in charges)])
    accounts = [_account(name, [c for c in charges if c.dataset == name], policy) for name in names]
    if as_json:
        print(json.dumps(accounts, indent=2))
        return
    terminal = Terminal()
    for account in accounts:
        left = (
            f"ε = {account['left']:g} of {account['budget']:g} is left"
            if account["budget"]
            else "no budget is set"
        )
        spent = f"ε = {account['epsilon']:g} and δ = {account['delta']:g} spent"
        terminal.say(f"Data set {account['dataset']!r}: {spent}; {left}.", "bold")
        if runs := account["runs"]:
            rows = (
                [r["time"], r["run"], r["unit"], f"{r['epsilon']:g}", f"{r['delta']:g}"]
                for r in runs
            )
            terminal.table(("Charged", "Run", "Unit", "ε", "δ"), rows)
    if not policy.budget:
        terminal.say(
            "Jobs without privacy.epsilon are not counted. To refuse them, set budget in "
            f"{home / POLICY}."
        )


def _account(dataset: str, charges: list[Charge], policy: Policy) -> dict[str, Any]:
    spent = sum(c.epsilon for c in charges)
    budget = policy.budget if dataset == policy.dataset else None
    runs = [
        c._asdict() | {"time": f"{datetime.fromtimestamp(c.time, UTC):%Y-%m-%d %H:%M} UTC"}
        for c in charges
    ]
    return {
        "dataset": dataset,
        "epsilon": spent,
        "delta": sum(charge.delta for charge in charges),
        "budget": budget,
        "left": budget and max(budget - spent, 0.0),
        "runs": runs,
    }
