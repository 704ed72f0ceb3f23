"""Running the commands in the tests' own process."""

from typer.testing import CliRunner

from paceline.cli.commands import app


def paceline(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def assert_refused(result, cause):
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr.splitlines()[-1]
