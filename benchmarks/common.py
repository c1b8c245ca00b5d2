import json
import os
import re
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
DATA = Path(os.environ.get("COVEY_DATA", HERE.parent.parent / "shared" / "data"))


def peer(script, *arguments):
    """Runs a peer in its own environment, which is installed on first use."""
    command = [HERE / "peers" / "run", script, *map(str, arguments)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def report(what, figures, target=None, met=None):
    verdict = f"  [{target}: {'met' if met else 'MISSED'}]" if target else ""
    print(f"{what}: {figures}{verdict}", flush=True)


def memory_mb(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) // 1024


def have(path):
    if not path.exists():
        print(f"skipped: {path} is absent; set COVEY_DATA")
    return path.exists()
