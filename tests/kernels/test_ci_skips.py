import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(("in_ci", "summary", "exit_code"), [("", "1 skipped", 0), ("true", "1 error", 1)])
def test_skipped_kernel_test_fails_in_ci(tmp_path, in_ci, summary, exit_code):
    node_id = f"{Path(__file__).with_name('test_cupy_mock.py')}::test_results_remain_on_device[emulated]"
    environment_without_compiler = os.environ | {"PATH": str(tmp_path), "CI": in_ci}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", node_id]
    process = subprocess.run(command, env=environment_without_compiler, capture_output=True, text=True)
    assert process.returncode == exit_code, process.stdout
    assert summary in process.stdout
