"""What a new release costs: in a large venv, and with services and a model across a fleet."""

import os
from statistics import median

import click

from benchmarks import job, large_wheel
from benchmarks.measure import expect
from benchmarks.site import fresh_site, repeat_option
from benchmarks.tools import apply_role, venv_role


@click.command()
@repeat_option
def small_change(repeat: int) -> None:
    """Change a small package in a venv of 20,000 files, bytecode included, and 2 GB."""
    ask = f"{job.VENV}/bin/python -c 'import app; print(app.__version__)'"
    changed, unchanged = [], []
    with fresh_site(1) as site:
        large_wheel.make(site, 2000, modules=10_000)
        for number in range(repeat + 2):
            large_wheel.write(site, "app", str(number), {})
            packages = ["large", f"app=={number}"]
            role = venv_role(site, packages, find_links=["wheels"], imports=["large", "app"])
            os.sync()
            changed.append(apply_role(site, role).seconds)
            unchanged.append(apply_role(site, role).seconds)
            expect(site.devices[0].sh(ask).stdout.strip(), str(number), "The live version")
    # Only from the third release on is an old generation removed too.
    click.echo(f"A small change: {median(changed[2:]):.2f} s; none: {median(unchanged[2:]):.2f} s")


@click.command()
@click.argument("sizes", nargs=-1, type=click.IntRange(1))
@click.option("--megabytes", type=click.IntRange(1), default=500)
def services(sizes: tuple[int, ...], megabytes: int) -> None:
    """Deploy a venv, a service and a release file to fleets of SIZES (by default, 10 and 100)."""
    model = "/opt/job/model"
    service = {
        "name": "job",
        "command": f"{job.VENV}/bin/python -c 'import requests, signal; signal.pause()'",
        "health": f"test -r {model}",
        "settle": 1,
    }
    tables = {"files": [{"source": "model", "path": model, "release": True}], "services": [service]}
    for size in sizes or (10, 100):
        with fresh_site(size) as site:
            with (site.root / "model").open("wb") as file:
                file.writelines(os.urandom(1_000_000) for _ in range(megabytes))
            role = {**venv_role(site, job.FIRST[-1:], imports=["requests"]), **tables}
            for phase, command in ("first", "apply"), ("no-change", "apply"), ("status", "status"):
                cost = apply_role(site, role, command)
                click.echo(
                    f"{size:>4} devices, {phase:<9} {cost.seconds:6.1f} s; a device: "
                    f"{cost.seconds / size:.3f} s, {cost.cpu_seconds / size:.3f} s of the "
                    f"controller's CPU; controller's peak {cost.peak_mb:.0f} MB"
                )
            for device in site.devices:
                found = device.sh(f"systemctl is-active job; stat -L -c %s {model}").stdout.split()
                expect(found, ["active", str(megabytes * 1_000_000)], device.name)
