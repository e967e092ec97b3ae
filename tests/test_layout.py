"""The rules of docs/architecture.md that a machine can check."""

import ast
import graphlib
import re
import subprocess
import sys
from collections import Counter

import pytest

import fsdpqlora
from scripts.flag_reference import reference
from tests.support.commands import ROOT

# Each part of a package may import only from later groups of that package.
ORDER = {
    "fsdpqlora": "__main__ > __init__ cli > api > commands > serving launcher > engine inference > training"
    " > planning evaluation > objectives > generation metrics > export > model > checkpoint > data weights"
    " > distributed > runs extensions > config > system > errors kernels",
    "fsdpqlora.model": "runner > build > images > cache calibration select_kernels > spec > probe > causal_lm"
    " > parallel > load adapters lm_head > experts > quantization > hf precision tiny_config untrained_tokens"
    " > context slicing > segment_sum",
    "fsdpqlora.data": "step_source > dataset loader > sampler > cache hold_out > mixing prompts > encode"
    " > source_examples > tokenize cutting > formats > columns > chat stats batch packing"
    " > document > images > readers",
    "fsdpqlora.kernels": "autotune cpu_backends fake > verify > dispatch > cpu gpu random_inputs > grouped_reference"
    " > reference int8_reference > dropout_mask quantized_weight",
}
SOURCES = [*(ROOT / "fsdpqlora").rglob("*.py"), *(ROOT / "kernels").rglob("*.py")]


def module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(parts if parts[0] == "fsdpqlora" else ("fsdpqlora", *parts))


MODULES = {module_name(path): path for path in SOURCES}


def imports():
    """Every import of one of our modules by another, also those inside functions."""
    for module, path in MODULES.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                names = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                names = [f"{node.module}.{alias.name}" for alias in node.names]
                names = [name if name in MODULES else node.module for name in names]
            else:
                continue
            for name in names:
                if name.split(".")[0] == "fsdpqlora":
                    yield module, name if name in MODULES else f"{name}.__init__"


@pytest.mark.parametrize("package", ORDER)
def test_imports_go_one_way(package):
    levels = {part: level for level, group in enumerate(ORDER[package].split(">")) for part in group.split()}

    def part_of(module):
        return module.removeprefix(f"{package}.").split(".")[0] if module.startswith(f"{package}.") else None

    assert {part_of(module) for module in MODULES} - {None, "__init__"} == levels.keys() - {"__init__"}
    edges = {(part_of(one), part_of(other)) for one, other in imports()}
    edges = {(one, other) for one, other in edges if one and other and one != other}
    assert len(edges) >= len(levels)
    assert not {(one, other) for one, other in edges if levels[one] >= levels[other]}


def test_no_imports_go_in_a_circle():
    graph = graphlib.TopologicalSorter()
    for one, other in set(imports()):
        graph.add(one, other)
    assert len(list(graph.static_order())) > 100


def test_no_folder_is_crowded():
    paths = [*SOURCES, *(ROOT / "tests").rglob("*.py"), *(ROOT / "scripts").rglob("*.py")]
    counts = Counter(str(path.parent.relative_to(ROOT)) for path in paths)
    assert counts["fsdpqlora"] <= 6
    assert {folder: count for folder, count in counts.items() if count > 16} == {}


def test_a_mistake_in_the_flags_or_the_paths_is_found_without_importing_torch():
    light = [
        name
        for name in MODULES
        if re.match(
            r"fsdpqlora\.(cli|config|runs|metrics|extensions|objectives\.(?!context|reference|grpo\.(?!__init__|objective|batches))|data\.readers|weights\.locate)",
            name,
        )
    ]
    code = (
        f"import sys, {', '.join(name.removesuffix('.__init__') for name in light)}; sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_the_public_names():
    assert sorted(fsdpqlora.__all__) == [
        "Batch",
        "Callback",
        "Config",
        "Model",
        "Objective",
        "RankError",
        "Run",
        "State",
        "UserError",
        "evaluate",
        "load",
        "train",
    ]


def test_the_flag_reference_is_current():
    assert (ROOT / "docs/flags.md").read_text() == reference(), "run: python scripts/flag_reference.py > docs/flags.md"


def files_that_match(pattern, within=""):
    paths = (path for path in SOURCES if path.is_relative_to(ROOT / "fsdpqlora" / within) or not within)
    return {str(path.relative_to(ROOT)) for path in paths if re.search(pattern, path.read_text())}


def test_components_take_a_section_and_not_every_flag():
    importers = files_that_match(r"config\.flags import (\([^)]*|.*)\b(Config|Flags)\b")
    assert 0 < len({path for path in importers if "/config/" not in path}) <= 25


@pytest.mark.parametrize(
    ("pattern", "within", "home"),
    [
        (r"(?i)format.[0-9]|predates|(earlier|first|older) release", "", "fsdpqlora/runs/migrations.py"),
        (r"(?i)(?<!u)int8", "training", "fsdpqlora/training/callbacks/"),
    ],
)
def test_a_feature_stays_in_its_home(pattern, within, home):
    found = files_that_match(pattern, within)
    assert found and all(path.startswith(home) for path in found), found


@pytest.mark.parametrize("package", ["training", "model"])
def test_only_objectives_know_kto_and_the_reference_model(package):
    assert not files_that_match(r"(?i)\bkto|ref_logprobs|reference.(model|pass|log-?prob)|mismatched", package)
