"""GPUs as schedulers name them."""

import re

# Time-slicing adds `::<replica>` to a UUID. Google's device plugin uses `nvidia0` and
# `nvidia0/vgpu1`.
_DEVICE = re.compile(
    r"(?P<uuid>(?:GPU|MIG)-[0-9A-Za-z/-]{1,80})(?:::[0-9]+)?"
    r"|(?:/dev/)?nvidia(?P<minor>[0-9]{1,3})(?:/vgpu[0-9]+)?"
)
_GRES = re.compile(r"Gres Name=gpu .*?Count=([0-9]{1,3}) .*?File=(\S+)")
_RANGE = re.compile(r"([0-9]{1,3})(?:-([0-9]{1,3}))?")


def parse_device(name: str) -> int | str | None:
    """A minor number or a UUID. `None` for anything else."""
    match = _DEVICE.fullmatch(name.strip())
    if match is None:
        return None
    return match["uuid"] or int(match["minor"])


def parse_gres(listing: str) -> dict[str, int | str | None]:
    """The device behind each of Slurm's GPU numbers, from the output of `slurmd -G`.

    The numbers follow the order of the lines. A line's `Index` is only the end of a file's name.
    """
    devices: list[int | str | None] = []
    for count, files in _GRES.findall(listing):
        names = [name for file in re.split(r",(?=/)", files) for name in _expand(file)]
        # A MIG device is several files, none of which is its own GPU.
        devices += map(parse_device, names) if len(names) == int(count) else [None] * int(count)
    return {str(number): device for number, device in enumerate(devices)}


def _expand(path: str) -> list[str]:
    """`/dev/nvidia[0,2-3]` is `nvidia0`, `nvidia2` and `nvidia3`."""
    stem, _, ranges = path.rpartition("/")[2].partition("[")
    bounds = ((int(first), int(last or first)) for first, last in _RANGE.findall(ranges))
    return [f"{stem}{n}" for first, last in bounds for n in range(first, last + 1)] or [stem]
