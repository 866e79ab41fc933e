"""`gtvnode demo`: the whole job on this machine, with nothing to configure."""

from pathlib import Path
from typing import Annotated

import typer

from gtvnode.cli.output import print_table

app = typer.Typer()


@app.command()
def demo(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the results go.")] = Path("gtvnode-demo"),
) -> None:
    """Send a simulated PET/CT to a node on this machine, and show what comes back."""
    print("Starting (a first run takes longer)", flush=True)
    from gtvnode.selftest.demo import run_demo

    result = run_demo(out, lambda step: print(step, flush=True))
    names = ", ".join(file.name for file in result.received)
    print(f"Received {names}, {result.turnaround_s:.1f} s after the first image left\n")
    rows = [
        (
            lesion["number"],
            lesion["side"],
            *(f"{lesion['features'][name]:.1f}" for name in ("mtv_ml", "suv_max", "suv_mean", "tlg_g")),
            ", ".join(flag["code"] for flag in lesion["flags"]),
        )
        for lesion in result.lesions
    ]
    print_table(("LESION", "SIDE", "VOLUME ML", "SUV MAX", "SUV MEAN", "TLG G", "FLAGS"), *rows)
    for flag in result.job.flags:
        print(f"Flag {flag['code']}: {flag['message']}")
    print(f"\nDice against the simulated truth: {result.dice:.2f} (model {result.job.model})")
    print(f"Report: {result.report}")
