"""Writes an audit's folder. It shows real rows, and replaces only an earlier audit."""

import json
from pathlib import Path

from covey.core.errors import UserError
from covey.core.files import write_atomically
from covey.report.audit_page import MARK, audit_page
from covey.trust.audit.findings import FORMAT, Audit

SUMMARY, PAGE = "audit.json", "audit.html"


def check_folder(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Choose a folder for the audit.")
    for name in (SUMMARY, PAGE):
        path = folder / name
        if path.is_symlink() or (path.exists() and not _is_ours(path)):
            raise UserError(f"{path} is not from an audit by this Covey. Choose another folder.")


def _is_ours(path: Path) -> bool:
    try:
        content = path.read_text(encoding="utf-8")
        if path.name == PAGE:
            return MARK in content
        stored = json.loads(content)
        return bool(stored["format"] <= FORMAT and {"simulation", "findings"} <= stored.keys())
    except (OSError, ValueError, KeyError, TypeError):
        return False


def write_audit(found: Audit, folder: Path) -> None:
    check_folder(folder)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    summary = json.dumps(found.summary, indent=2) + "\n"
    write_atomically(folder / PAGE, audit_page(found).encode(), private=True)
    write_atomically(folder / SUMMARY, summary.encode(), private=True)
