"""The package as a whole: its layers, its weight, and its wheel."""

import ast
import re
import shutil
import subprocess
import sys
import zipfile
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

from tests.commands import ROOT, run

PACKAGE = ROOT / "alf_ddp"
LAYERS = [
    *("__main__", "train", "compare", "evaluate", "export", "convert", "launch", "command"),
    *("comparison", "policies", "settings", "training", "storage"),
    *("engine", "algorithms", "optim", "data"),
    *("networks", "environments", "adaptive", "distributed", "recording", "common", "errors"),
]


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_go_one_way():
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        layer = LAYERS.index(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
        for name in imported_names(path):
            if name.startswith("alf_ddp."):
                assert LAYERS.index(name.split(".")[1]) >= layer, f"{path} imports {name}"


def test_no_files_import_each_other_in_a_circle():
    """Imports that are only for type checking, or inside a function, do not count."""
    files = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in PACKAGE.rglob("*.py")
    }
    imports = {name: set() for name in files}
    for name, path in files.items():
        for node in ast.parse(path.read_text()).body:
            for alias in node.names if isinstance(node, ast.ImportFrom) else ():
                member = f"{node.module}.{alias.name}"
                imports[name].add(member if member in files else node.module)
    assert "alf_ddp.engine.update" in imports["alf_ddp.engine.learner"]
    TopologicalSorter(imports).prepare()  # raises CycleError


def private_names_used(path):
    """Those that it takes from a module, or from an object other than `self`."""
    names = {part for name in imported_names(path) for part in name.split(".")}
    for node in ast.walk(ast.parse(path.read_text())):
        is_private = isinstance(node, ast.Attribute) and node.attr.startswith("_")
        if is_private and not re.match(r"self$|gin\.|os$", ast.unparse(node.value)):
            names.add(node.attr)
    return {name for name in names if re.match("_[^_]", name)} - {
        "_replace",
        "_make",
        "_asdict",
        "_fields",
    }


def test_private_names_are_used_only_where_they_are_defined_and_torchs_in_one_file():
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "common/torch_internals.py"}:
        own = set(re.findall(r"(?:def |self\.|kind\.)(_\w+)", path.read_text()))
        own.add("_ddp_activated_rank" if path.name == "decorator.py" else "")  # documented
        assert private_names_used(path) <= own, path


@pytest.mark.parametrize(
    ("statement", "heavy"),
    [
        (
            "import alf_ddp, alf_ddp.train, alf_ddp.evaluate, alf_ddp.comparison.report",
            {"torch", "gymnasium"},
        ),
        ("from alf_ddp import adaptive, data_distributed", {"gymnasium", "tensorboard", "gin"}),
    ],
)
def test_imports_stay_light(statement, heavy):
    assert not heavy & set(run("-c", f"import sys; {statement}; print(*sys.modules)").split())


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        ("train", "--num_workers"),
        ("compare", "--output"),
        ("evaluate", "--video"),
        ("export", "--output"),
        ("convert", "--gin_param"),
        ("launch", "--max_restarts"),
    ],
)
def test_each_subcommand_has_its_help(command, flag):
    assert f"\n  {flag}\n" in run("-m", "alf_ddp", command, "--help", is_new=True)


def test_wheel_holds_every_file_of_the_package_and_the_console_script():
    shutil.copytree(PACKAGE, "source/alf_ddp", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, "source")
    files = {str(p.relative_to("source")) for p in Path("source/alf_ddp").rglob("*") if p.is_file()}
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "source"]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(Path("source/dist").glob("*.whl"))) as wheel:
        assert files <= set(wheel.namelist())
        (scripts,) = (name for name in wheel.namelist() if name.endswith("entry_points.txt"))
        assert b"alf-ddp = alf_ddp.__main__:main" in wheel.read(scripts)
