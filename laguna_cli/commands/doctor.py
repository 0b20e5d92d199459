"""`laguna doctor`."""

import click

from laguna_cli import main
from laguna_cli.options import model_options
from laguna_cli.terminal import stderr_console, stdout_console
from laguna_core.errors import MachineError
from laguna_core.settings import Settings


@click.command("doctor")
@click.option("--json", "as_json", is_flag=True, help="Print the checks and the plan as one JSON object.")
@click.option(
    "--self-test",
    is_flag=True,
    help="Also load the model, downloading it if need be, and test its answers, speculation and paging. "
    "The report leaves out your user name and home folder, so it can go into a bug report.",
)
@model_options
def command(as_json: bool, self_test: bool, settings: Settings) -> None:
    """Check this machine and show the memory plan.

    Needs no GPU, no model and no working torch. With --vram it plans for a card that you do not have yet.
    The exit status is 3 if a check fails.
    """
    from laguna_cli.doctor import privacy, report, selftest
    from laguna_cli.doctor.defaults import check_defaults
    from laguna_cli.doctor.verdict import verdict

    with stderr_console().status("Checking this machine"):
        findings = report.examine(settings, check_defaults(main.with_defaults()))
    if self_test:
        findings = selftest.add_self_test(findings, settings)
    findings.verdict = verdict(findings, settings)
    if self_test:
        findings = privacy.anonymise(findings)
    if as_json:
        click.echo(report.as_json(findings))
    else:
        report.show(findings, stdout_console())
    if any(check.status == "fail" for check in findings.checks):
        raise click.exceptions.Exit(MachineError.exit_status)
