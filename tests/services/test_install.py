"""Chiasm installed away from its checkout. Only its dependencies are borrowed from this environment."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.pictures import blotches, saved
from tests.support.processes import Stack

ROOT = Path(__file__).parents[2]
PACKAGES = [each.parent for each in (*ROOT.glob("*/chiasm*/__init__.py"), *ROOT.glob("services/*/*/__init__.py"))]


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*.*") if "__pycache__" not in path.parts}


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installed_copy_serves(tmp_path, tiny_vlm_folder, tool, source):
    git, repository = tool("git"), tmp_path / "repository"
    shutil.copytree(ROOT, repository, ignore=shutil.ignore_patterns(".git", ".venv", ".tools", ".*_cache"))
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, repository)
        [requirement] = tmp_path.glob("*.whl")
    else:
        for words in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "Test"]):
            run(git, *words, cwd=repository)
        requirement = f"git+{repository.as_uri()}"

    environment = tmp_path / "environment"
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    run(sys.executable, "-m", "pip", "--python", environment / "bin/python", "install", "--no-deps", requirement)
    shutil.rmtree(repository)
    [installed] = environment.glob("lib/*/site-packages")
    for package in PACKAGES:
        assert files_in(installed / package.name) == files_in(package)
    # A folder named in a .pth file is searched, but its own .pth files, and so the checkout, are not.
    (installed / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    program = environment / "bin/chiasm"
    (tmp_path / "photo.jpg").write_bytes(saved(blotches(50, 50), "JPEG"))
    # A copy would compile the kernels anew, and float16 needs none.
    with Stack(tiny_vlm_folder, "--dtype=float16", program=program, cwd=tmp_path) as stack:
        assert run(
            program, "chat", "--url", stack.url, "--image=photo.jpg", "--max-tokens=20", "Hi", cwd=tmp_path
        ).strip()
