"""Runs each group of costly tests whose code has changed since the group last passed. `--all` runs every group.

When a group passes, a digest of its files goes into `tests/costly.json`. Commit that file, and CI skips the group.
"""

import argparse
import hashlib
import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).parents[1]
PASSED = Path("tests/costly.json")
PYTEST = [sys.executable, "-m", "pytest", "-q", "-n", "2", "--dist", "worksteal"]
LIBRARIES = ("torch", "triton")  # a new version of either counts as a change to every group

# The code that each `costly(group=...)` mark depends on.
GROUPS = {
    "kernels": [
        "kernels",
        "fsdpqlora/model/adapters",
        "fsdpqlora/model/quantization",
        "fsdpqlora/model/experts",
        "pyproject.toml",
    ],
    "models": ["fsdpqlora/model", "fsdpqlora/planning", "fsdpqlora/generation", "kernels/fake.py", "examples/shapes"],
    "faults": ["fsdpqlora/launcher", "fsdpqlora/distributed", "fsdpqlora/checkpoint", "fsdpqlora/system/signals.py"],
    "gguf_adapter": ["fsdpqlora/export/gguf_adapter", "fsdpqlora/export/gguf.py", "Makefile"],
    "gpu_check": ["kernels", "scripts/gpu_check.sh", "scripts/benchmarks", "scripts/checks", "scripts/support"],
}


def digest(root: Path, paths: list[str]) -> str | None:
    """Returns a digest of the files that git lists under these paths, or None if git cannot list them all."""
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "--error-unmatch", "--", *paths]
    try:
        names = b"\n".join(sorted(subprocess.check_output(listing, cwd=root).splitlines()))
        hashes = subprocess.check_output(["git", "hash-object", "--stdin-paths"], cwd=root, input=names)
    except (OSError, subprocess.CalledProcessError):
        return None
    versions = " ".join(version(library) for library in LIBRARIES).encode()
    return hashlib.sha256(names + hashes + versions).hexdigest()


def run_changed(root: Path, groups: dict[str, list[str]], everything: bool = False) -> bool:
    """Returns whether every group that had to run has passed."""
    record = root / PASSED
    passed = json.loads(record.read_text()) if record.exists() else {}
    all_passed = True
    for group, paths in groups.items():
        current = digest(root, paths)
        if current and current == passed.get(group) and not everything:
            print(f"{group}: skipped, because its code has not changed since it last passed", flush=True)
            continue
        print(f"{group}: running", flush=True)
        marks = f"costly(group='{group}') and not whole_grid and not every_family"
        if subprocess.call([*PYTEST, "-m", marks], cwd=root):
            all_passed = False
            passed.pop(group, None)
        elif current:
            passed[group] = current
        record.write_text(json.dumps(passed, indent=2, sort_keys=True) + "\n")
    return all_passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true")
    sys.exit(0 if run_changed(ROOT, GROUPS, parser.parse_args().all) else 1)
