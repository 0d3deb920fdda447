"""GPUs as schedulers name them."""

import re

# Time-slicing adds `::<replica>` to a UUID. Google's device plugin uses `nvidia0` and
# `nvidia0/vgpu1`.
_DEVICE = re.compile(
    r"(?P<uuid>(?:GPU|MIG)-[0-9A-Za-z/-]{1,80})(?:::[0-9]+)?"
    r"|(?:/dev/)?nvidia(?P<minor>[0-9]{1,3})(?:/vgpu[0-9]+)?"
)


def parse_device(name: str) -> int | str | None:
    """A minor number or a UUID. `None` for anything else."""
    match = _DEVICE.fullmatch(name.strip())
    if match is None:
        return None
    return match["uuid"] or int(match["minor"])
