"""Which device each of Slurm's GPU numbers stands for.

The numbers need match neither NVML's indexes nor the minor numbers. Slurm derives them from
gres.conf and the node's `Gres` in slurm.conf, and so do we, from the lines that the prolog copies:

    SLURMD_NODENAME=gpu01
    NodeName=gpu[01-04] Name=gpu Type=a100 File=/dev/nvidia[0-3]
    NodeName=gpu[01-04] CPUs=64 Gres=gpu:a100:4

A line `UNREADABLE=path` stands for a file that it could not copy.
"""

import functools
import re
from collections.abc import Sequence

from underrun.errors import UnderrunError
from underrun.jobs.devices import parse_device
from underrun.records.samples import GpuSample
from underrun.settings import hosts
from underrun.text import printable

Device = int | str | None
"""A minor number or a UUID. `None` for one that is not a whole NVIDIA GPU."""

_PAIR = re.compile(r'(\w+)\s*=\s*("[^"]*"|\S+)')
_NODE_GPUS = re.compile(r"gpu(?::(?!no_consume)([^:]+?))??(?::no_consume)?(?::([0-9]{1,3}))?")
_LISTED_GPUS = re.compile(r"Gres Name=gpu .*?Count=([0-9]{1,3}) .*?File=(\S+)")


def numbered_devices(text: str, gpus: Sequence[GpuSample]) -> list[Device]:
    """In Slurm's order. Raises `UnderrunError` rather than guess. `gpus` are NVML's."""
    if not text.startswith("SLURMD_NODENAME="):
        return _listed_devices(text)
    autodetect, files, count = _settings(text)
    if autodetect == "off":
        if len(files) < count:
            raise UnderrunError("gres.conf gives a `File` for fewer GPUs than slurm.conf counts.")
        return list(files)
    if autodetect not in ("nvml", "nvidia"):
        raise UnderrunError(f"The order under AutoDetect={printable(autodetect)} is not known.")
    if any(gpu.mig_enabled for gpu in gpus):
        raise UnderrunError("AutoDetect numbers MIG devices among the whole GPUs.")
    chosen = [gpu for gpu in gpus if len(files) < count or gpu.minor_number in files]
    minors = [gpu.minor_number for gpu in chosen if gpu.minor_number is not None]
    if not len(minors) == len(chosen) == count:
        raise UnderrunError(
            f"Slurm has {count} GPUs here, and the driver names {len(minors)}. "
            "If Slurm is to use only some, give each a `File` in gres.conf."
        )
    # Slurm sorts by file, then by NVML's index, which only its nvml plugin reports.
    return list(minors if autodetect == "nvml" else sorted(minors))


@functools.lru_cache(maxsize=1)
def _settings(text: str) -> tuple[str, tuple[Device, ...], int]:
    """The node's AutoDetect, the devices that gres.conf names for it, and its number of GPUs."""
    first, *lines = (
        {key.lower(): value.strip('"') for key, value in _PAIR.findall(line)}
        for line in text.split("\n")
    )
    node = first.get("slurmd_nodename", "")
    autodetect, node_autodetect, gres, default_gres = "off", "", "", ""
    entries: list[tuple[str, list[Device]]] = []
    for line in lines:
        if path := line.get("unreadable"):
            raise UnderrunError(f"The prolog cannot read {printable(path)}.")
        if "nodename" not in line:
            autodetect = line.get("autodetect", autodetect)
        elif line["nodename"].upper() == "DEFAULT":
            default_gres = line.get("gres", default_gres)
        elif node not in _expand("NodeName", line["nodename"]):
            continue
        elif "name" in line or "autodetect" in line:
            node_autodetect = line.get("autodetect", node_autodetect)
        else:
            gres = line.get("gres", default_gres)
        if line.get("name", "").lower() == "gpu":
            devices = _devices(line.get("file", ""))
            if "multiplefiles" in line:  # One MIG device.
                devices = [None]
            entries.append((line.get("type", "").lower(), devices))
    files, count = _take_in_order(gres.lower(), entries)
    if not count:
        raise UnderrunError(f"slurm.conf gives the node {printable(node)} no `Gres=gpu`.")
    return (node_autodetect or autodetect).lower(), tuple(files), count


def _take_in_order(gres: str, entries: list[tuple[str, list[Device]]]) -> tuple[list[Device], int]:
    """Each part of a `Gres`, such as `gpu:a100:2`, takes the first devices of its type."""
    files: list[Device] = []
    total = 0
    for part in filter(None, map(_NODE_GPUS.fullmatch, gres.split(","))):
        wanted = int(part[2] or 1)
        total += wanted
        for entry in list(entries):
            gpu_type, devices = entry
            if wanted > 0 and part[1] in (None, gpu_type):
                entries.remove(entry)
                files += devices[:wanted]
                wanted -= len(devices)
    return files, total


def _expand(key: str, ranges: str) -> list[str]:
    try:
        return hosts.expand_ranges(ranges)
    except ValueError:
        raise UnderrunError(f"{key}={printable(ranges)} is not understood.") from None


def _listed_devices(listing: str) -> list[Device]:
    """From the output of `slurmd -G`, which the prolog of the first release kept."""
    devices: list[Device] = []
    for count, files in _LISTED_GPUS.findall(listing):
        named = _devices(files)
        # A MIG device is several files, none of which is its own GPU.
        devices += named if len(named) == int(count) else [None] * int(count)
    return devices


def _devices(files: str) -> list[Device]:
    """`/dev/nvidia[0,2-3],/dev/nvidia5` is 0, 2, 3 and 5."""
    return [parse_device(path.rpartition("/")[2]) for path in _expand("File", files)]
