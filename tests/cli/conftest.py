import pytest
from cli_tools import HEADER, fill_sheet, make_table_rows, write_csv

from gpu_sampling.cli import main


class CliRunner:
    """Runs commands in this process. `out` and `err` hold the output of the last one."""

    def __init__(self, capsys):
        self._capsys = capsys

    def get_exit_code(self, *args):
        exit_code = main([str(arg) for arg in args])
        self.out, self.err = self._capsys.readouterr()
        return exit_code

    def __call__(self, *args):
        """Run a command that must succeed and suggest a next step. Return its standard output."""
        assert self.get_exit_code(*args) == 0, self.err
        assert "Next" in self.err
        return self.out.strip()

    def expect_error(self, *args):
        """Run a command that must fail with exactly one error message. Return its standard error."""
        assert self.get_exit_code(*args) == 2
        assert not self.out
        assert self.err.count("gpu-sampling: ") == 1
        return self.err

    def pick_sheet(self, *args):
        return self("pick", *args, "--job", "job", "--format", "csv")

    def label_round(self, *args, **fill_options):
        sheet = self.pick_sheet(*args)
        answers = fill_sheet(sheet, **fill_options)
        self("learn", sheet, "--job", "job")
        return answers


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """A runner whose working directory contains parts.csv."""
    monkeypatch.chdir(tmp_path)
    write_csv("parts.csv", [HEADER, *make_table_rows()])
    return CliRunner(capsys)


@pytest.fixture
def labels(cli):
    """The labels of the first round of the job in the directory `job`."""
    return cli.label_round("parts.csv", "--seed", 0)
