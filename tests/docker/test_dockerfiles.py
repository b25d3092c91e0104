"""Static checks of the Dockerfiles, which need no Docker engine."""

import re
import subprocess
import tomllib
from pathlib import Path, PurePosixPath

import pytest

ROOT = Path(__file__).parents[2]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def read_arguments(file_name, instruction):
    return re.findall(rf"^{instruction} (.*)", (ROOT / "docker" / file_name).read_text(), re.MULTILINE)


def is_in_build_context(name):
    """Apply .dockerignore: the last pattern that matches the file or one of its directories decides."""
    paths, is_included = [PurePosixPath(name), *PurePosixPath(name).parents[:-1]], True
    for line in (ROOT / ".dockerignore").read_text().splitlines():
        if any(path.full_match(line.removeprefix("!")) for path in paths):
            is_included = line.startswith("!")
    return is_included


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a Git checkout")
def test_build_context_has_all_tracked_files_except_checkout_settings():
    names = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")[:-1]
    ignored = {name for name in names if not is_in_build_context(name)}
    assert ignored == {".ci/run", ".gitattributes", ".gitignore", ".python-version"}


@pytest.mark.parametrize("name", ["pool.csv", "job/job.json", "bench/out/scores.csv", ".git/config"])
def test_build_context_excludes_user_data(name):
    assert not is_in_build_context(name)


@pytest.mark.parametrize("file_name", ["Dockerfile", "test.Dockerfile"])
def test_image_runs_as_created_non_root_user(file_name):
    (user,) = read_arguments(file_name, "USER")
    assert any(
        re.search(rf"useradd --uid [1-9]\d* .*\b{user}\b", line) for line in read_arguments(file_name, "RUN")
    )


def test_cuda_image_copies_all_wheel_sources():
    copied = {name for line in read_arguments("Dockerfile", "COPY") for name in line.split()[:-1]}
    packaged = PYPROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["only-include"]
    assert copied == {"pyproject.toml", PYPROJECT["project"]["readme"], *packaged}
    assert {f"!{name}" for name in copied} <= set((ROOT / ".dockerignore").read_text().splitlines())


def test_cuda_image_extras_and_entrypoint_match_pyproject():
    (extras,) = read_arguments("Dockerfile", "ARG")
    assert set(extras.removeprefix("EXTRAS=").split(",")) <= set(
        PYPROJECT["project"]["optional-dependencies"]
    )
    assert read_arguments("Dockerfile", "ENTRYPOINT") == [
        f'["{name}"]' for name in PYPROJECT["project"]["scripts"]
    ]


def test_documented_docker_command_persists_kernel_cache():
    (cache_directory,) = re.findall(r"CUPY_CACHE_DIR=(\S+)", " ".join(read_arguments("Dockerfile", "ENV")))
    assert read_arguments("Dockerfile", "VOLUME") == [cache_directory]
    assert f"install -d -m 1777 {cache_directory}" in read_arguments("Dockerfile", "RUN")
    assert re.search(rf"docker run .* -v [\w-]+:{cache_directory} ", (ROOT / "docs" / "gpu.md").read_text())
