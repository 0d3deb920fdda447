"""`underrun gateway`."""

import asyncio
from pathlib import Path

import click

from underrun.cli.serve import start_logging
from underrun.settings.gateway import GatewaySettings


@click.command("gateway")
@click.option(
    "--config", required=True, type=click.Path(path_type=Path, readable=False), help="A YAML file."
)
@click.option("--check", is_flag=True, help="Only validate the settings and the files they name.")
def command(config: Path, check: bool) -> None:
    """Turn alerts into captures of whole jobs, across nodes.

    SIGHUP reloads the tokens and certificates. SIGTERM stops it.
    """
    from underrun.gateway import lifecycle
    from underrun.settings.loader import read_record

    settings = read_record(config, GatewaySettings)
    if check:
        lifecycle.check(settings)
        click.echo("The settings are valid.")
        return
    start_logging()
    asyncio.run(lifecycle.serve(settings))
