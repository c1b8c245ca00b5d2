"""Every kind of page in a real browser, made from data whose names try to run a script."""

import json
import os
import re
import shutil
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import polars as pl
import pytest
from pages import Page
from support import hospitals, table_job

import covey
from covey.report.audit_page import audit_page
from covey.report.prices import Price, to_page
from covey.trust.audit.findings import Audit, Finding, Picture

CHROMIUM = shutil.which("chromium")
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
SHORT = "<script>ran=1</script>"  # so that a chart shows all of it
LONG = f'"></text></svg></title>{SHORT}<img src=asked>'
WIDTHS = (390, 1280)
POLICY = r'<meta http-equiv="Content-Security-Policy" content="default-src \'none\'.*?>'
PROBE = """<link rel="icon" href="data:,"><script>
onload = () => document.body.replaceChildren(JSON.stringify(
  [...document.querySelectorAll("iframe")].map(({name, contentWindow: page}) => ({
    name,
    ran: "ran" in page,
    requests: page.performance.getEntriesByType("resource").length,
    overflows: page.document.documentElement.scrollWidth > page.innerWidth,
    text: page.document.body.textContent,
    charts: [...page.document.querySelectorAll("svg")].map(chart => ({
      text: chart.textContent,
      drawn: [...chart.querySelectorAll(".series :is(path, rect, circle)")].some(shape => {
        const {fill, stroke} = page.getComputedStyle(shape);
        return shape.getBoundingClientRect().width > 1 && (fill + stroke).includes("43, 123, 186");
      }),
    })),
  }))
));
</script>"""

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")


def hostile_pages(folder):
    tables = [t.with_columns(site=pl.lit(f"{n}{LONG}")) for n, t in hospitals(6, 40).items()]
    table = pl.concat(tables).rename({"dose": SHORT, "sick": LONG})
    table = table.with_columns(pl.col(LONG).replace("yes", f"y{LONG}"))
    job = table_job(
        folder,
        {"all": table},
        target=LONG,
        data={"site_column": "site"},
        training={"algorithm": "fedavg", "rounds": 4},
        simulation={"dropout": 0.2},
    )
    covey.simulate(job, out=folder / "run")
    covey.describe(job, out=folder / "described")
    cells = np.array([LONG])
    picture = Picture(LONG, True, cells, cells, cells, (LONG,))
    audit = Audit(None, [Finding("inversion", LONG, LONG, "leak found", {})], [LONG], [picture])
    prices = [Price(n, "epsilon", {}, LONG, None, "auc", 0.8, 0.1, n, bytes=n) for n in (1, 2)]
    return {
        "run": (folder / "run" / "report.html").read_text("utf-8"),
        "described": (folder / "described" / "report.html").read_text("utf-8"),
        "audit": audit_page(audit),
        "tradeoff": to_page(prices),
    }


def browse(folder):
    """What the probe found, and the paths that the browser asked for."""
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    root = hasattr(os, "geteuid") and os.geteuid() == 0
    flags = [*FLAGS, f"--user-data-dir={folder / 'profile'}", *["--no-sandbox"] * root]
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            command = [CHROMIUM, *flags, "--dump-dom", f"http://127.0.0.1:{server.server_port}/"]
            shown = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout
        finally:
            server.shutdown()
    return json.loads(Page(shown.decode()).texts[-1]), asked


def test_pages_draw_their_charts_and_neither_ask_nor_run_anything(tmp_path):
    pages = hostile_pages(tmp_path)
    for name, source in pages.items():  # without its policy, only the escaping protects a page
        bare, found = re.subn(POLICY, "", source)
        assert found == 1
        (tmp_path / f"{name}.html").write_text(bare, encoding="utf-8")
    (tmp_path / "control.html").write_text(LONG.replace("asked", "control.png"))
    frames = [(name, width) for name in pages for width in WIDTHS] + [("control", 390)]
    framed = (f'<iframe name={n} src="{n}.html" width={width}></iframe>' for n, width in frames)
    (tmp_path / "index.html").write_text(PROBE + "".join(framed))

    (*seen, control), asked = browse(tmp_path)
    assert (control["ran"], control["requests"]) == (True, 1)
    assert set(asked) == {"/", "/control.png", *(f"/{name}.html" for name, _ in frames)}
    for page in seen:
        assert (page["ran"], page["requests"], page["overflows"]) == (False, 0, False), page["name"]
        assert LONG in page["text"]
        assert len(page["charts"]) == len(Page(pages[page["name"]]).charts)
        assert all(chart["drawn"] for chart in page["charts"])
    assert len(seen[0]["charts"]) >= 6
    assert any(SHORT in chart["text"] for chart in seen[0]["charts"])
