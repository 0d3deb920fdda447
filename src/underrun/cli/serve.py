"""`underrun serve`."""

import asyncio
import logging
import os
from pathlib import Path

import click
from msgspec.structs import replace

from underrun.settings import values


@click.command("serve")
@click.option("--config", type=click.Path(path_type=Path, readable=False), help="A YAML file.")
@click.option("--check", is_flag=True, help="Only validate the settings and the files they name.")
@click.option("--listen", metavar="HOST:PORT", help="Serve HTTP here, whatever the settings say.")
def command(config: Path | None, check: bool, listen: str | None) -> None:
    """Run the daemon. It needs no settings, no root and no GPU.

    SIGHUP reloads the settings, tokens and certificate. SIGTERM stops it.
    """
    from underrun.daemon import lifecycle
    from underrun.monitor import settings

    # A restart after an upgrade must not fail on a value that an earlier release took.
    warnings: list[str] = []
    loaded = settings.load(config, warn=None if check else warnings.append)
    if listen is not None:
        loaded = replace(loaded, listen=values.parse_argument("--listen", listen, values.address))
    if check:
        lifecycle.check(loaded)
        click.echo("The settings are valid.")
        return
    start_logging()
    asyncio.run(lifecycle.serve(loaded, config, " ".join(warnings) or None))


def start_logging() -> None:
    stamp = "" if "JOURNAL_STREAM" in os.environ else "%(asctime)s "
    logging.basicConfig(level=logging.INFO, format=f"{stamp}%(levelname)s %(message)s")
