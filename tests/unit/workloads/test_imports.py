"""Workloads share code only through `workloads.common` and `data`."""

import ast
from pathlib import Path

import pytest

from deepspeed_trainer.config.train import BUILT_IN

TRAINER = Path(__file__).parents[3] / "trainer" / "deepspeed_trainer"
PREFIX = "deepspeed_trainer.workloads."


def imported_workload_packages(folder):
    names = []
    for file in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                names += [f"{node.module}.{alias.name}" for alias in node.names]
    return {name.split(".")[2] for name in names if name.startswith(PREFIX)}


@pytest.mark.parametrize("name", [*BUILT_IN, "common"])
def test_no_workload_package_imports_another_workload(name):
    assert imported_workload_packages(TRAINER / "workloads" / name) == {name, "common"}


def test_data_imports_no_workload():
    assert (TRAINER / "data").is_dir()
    assert imported_workload_packages(TRAINER / "data") == set()
