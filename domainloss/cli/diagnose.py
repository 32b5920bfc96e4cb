"""``domainloss diagnose``: what went wrong, from a log alone."""

import json
from pathlib import Path
from typing import Annotated

import typer


def diagnose(
    log: Annotated[
        Path,
        typer.Argument(help="A trainer_state.json, a run's folder, saved console output, or a CSV export."),
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list of findings, and nothing else.")] = False,
    accumulation: Annotated[int | None, typer.Option(min=1, help="The run's gradient accumulation steps.")] = None,
    interval: Annotated[int | None, typer.Option(min=1, help="Steps per logged line, if the log has no steps.")] = None,
    vocab_size: Annotated[
        int | None,
        typer.Option("--vocab-size", "--vocabulary", min=2, help="By default, from a config.json beside the log."),
    ] = None,
    pretrained: Annotated[bool, typer.Option("--pretrained", help="The run starts from a trained model.")] = False,
) -> None:
    """Say why a logged loss is 0.0, NaN, huge or stuck.

    The exit status is 0 with no findings, 1 with findings, and 2 if the log cannot be read or has no losses.
    """
    from domainloss.health.losses import Run
    from domainloss.logs import find_log
    from domainloss.logs.diagnosis import diagnose_log, vocab_size_beside

    file = find_log(log)
    run = Run(True, interval, accumulation, vocab_size or vocab_size_beside(file), pretrained)
    findings, losses = diagnose_log(file, run)
    if as_json:
        print(json.dumps([finding.to_dict() for finding in findings], indent=2, allow_nan=False))
    else:
        print(f"{file}: {losses:,} training losses, {len(findings) or 'no'} finding{'s' * (len(findings) != 1)}.")
        for finding in findings:
            print(f"\n{finding}")
        if not findings:
            print("Losses cannot show every fault, such as labels shifted twice. HealthCallback sees the batches too.")
    raise typer.Exit(1 if findings else 0)
