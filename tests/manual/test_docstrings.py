"""Runs the docstrings' examples as doctests, with `gs` and `np` already imported."""

import doctest
import importlib
import inspect
from pathlib import Path

import numpy as np
import pytest

import gpu_sampling as gs

PACKAGE_DIRECTORY = Path(gs.__file__).parent
DOCTEST_MODULE_NAMES = [
    ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts)
    for path in sorted(PACKAGE_DIRECTORY.rglob("*.py"))
    if ">>> " in path.read_text("utf-8")
]


@pytest.mark.parametrize("module_name", DOCTEST_MODULE_NAMES)
def test_doctests_pass(module_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = importlib.import_module(module_name)
    option_flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    result = doctest.testmod(module, globs={"gs": gs, "np": np}, optionflags=option_flags)
    assert result.attempted > 0
    assert result.failed == 0


@pytest.mark.parametrize("name", sorted(set(gs.__all__) - {"DeviceError", "InputError"}))
def test_public_docstring_has_required_sections(name):
    public_object = getattr(gs, name)
    docstring_lines = {line.strip() for line in public_object.__doc__.splitlines()}
    assert "Examples" in docstring_lines
    if inspect.isfunction(public_object):
        assert "Parameters" in docstring_lines
        assert "Returns" in docstring_lines
