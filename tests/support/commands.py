"""The commands, called in the test's own process, which saves most of a second each time."""

from typer.testing import CliRunner

from shadowloop.server.cli.main import app


def output_of(*arguments, status=0):
    """Return what a command prints. Errors and log lines need `processes.shadowloop`."""
    done = CliRunner().invoke(
        app, [str(argument) for argument in arguments], catch_exceptions=False
    )
    assert done.exit_code == status, done.output
    return done.stdout
