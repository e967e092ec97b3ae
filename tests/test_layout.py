"""The rules of docs/architecture.md that a machine can check."""

import ast
import graphlib
import importlib.util

import fsdpqlora
from scripts.flag_reference import reference
from tests.commands import ROOT

# A part may import only those in later groups, and the small modules that any may.
ORDER = [
    {"__main__"},
    {"cli"},
    {"commands"},
    {"launch"},
    {"rank"},
    {"engine"},
    {"training"},
    {"course", "record"},
    {"fit", "export", "checkpoint", "metrics", "saved"},
    {"prepare", "loop"},
    {"planning", "feed"},
    {"model", "data"},
    {"kernels"},
]
LEVELS = {part: level for level, parts in enumerate(ORDER) for part in parts}


def imports():
    for path in [*(ROOT / "fsdpqlora").rglob("*.py"), *(ROOT / "fsdpqlora/kernels").glob("*.py")]:
        *package, _ = parts = path.relative_to(ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                name = importlib.util.resolve_name(
                    "." * node.level + (node.module or node.names[0].name), ".".join(package)
                )
                if parts[1] not in (imported := name.split(".")[1], "__init__"):
                    yield parts[1], imported


def test_imports_go_one_way():
    small = len(ORDER) - 1.5  # above the kernels, which import nothing of ours
    wrong = {(one, other) for one, other in imports() if LEVELS.get(one, small) >= LEVELS.get(other, small)}
    assert not {pair for pair in wrong if LEVELS.keys() & set(pair)}


def test_no_imports_go_in_a_circle():
    graph = graphlib.TopologicalSorter()
    for one, other in set(imports()):
        graph.add(one, other)
    assert len(list(graph.static_order())) > len(LEVELS)


def test_the_public_names():
    assert sorted(fsdpqlora.__all__) == ["Config", "RankError", "UserError", "train"]


def test_the_flag_reference_is_current():
    assert (ROOT / "docs/flags.md").read_text() == reference(), "run: python scripts/flag_reference.py > docs/flags.md"
