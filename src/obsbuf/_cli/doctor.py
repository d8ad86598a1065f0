"""`obsbuf doctor`."""

import json
from typing import Annotated

import typer

from obsbuf._cli.mistakes import reported
from obsbuf._device.doctor import describe, examine


def doctor(
    device: Annotated[str, typer.Option(help="The device to measure the transfer to.")] = "auto",
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Show the devices, the memory limits, the kernel in use and the measured bandwidth."""
    with reported():
        report = examine(device)
    print(json.dumps(report) if as_json else describe(report))
