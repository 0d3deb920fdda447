"""A listening socket that bounds its connections, those in a TLS handshake too."""

import contextlib
import socket
from collections import Counter
from typing import Any

from underrun.settings import Address

MAX_CONNECTIONS = 256


class Listener(socket.socket):
    """At the limit, the address with the most connections loses its oldest.

    Refusing the newest would let whoever holds idle ones keep Prometheus and probes out.
    """

    def __init__(self, address: Address) -> None:
        """Raises `OSError`."""
        is_ipv6 = ":" in address.host
        super().__init__(socket.AF_INET6 if is_ipv6 else socket.AF_INET, proto=socket.IPPROTO_TCP)
        self._hosts: dict[socket.socket, str] = {}
        self.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            self.bind((address.host, address.port))
        except OSError:
            self.close()
            raise

    def accept(self) -> tuple[socket.socket, Any]:
        connection, address = super().accept()
        self._hosts = {held: host for held, host in self._hosts.items() if held.fileno() >= 0}
        if len(self._hosts) >= MAX_CONNECTIONS:
            ((busiest, _),) = Counter(self._hosts.values()).most_common(1)
            oldest = next(held for held, host in self._hosts.items() if host == busiest)
            del self._hosts[oldest]
            with contextlib.suppress(OSError):  # Its transport reads the end, and closes it.
                oldest.shutdown(socket.SHUT_RDWR)
        self._hosts[connection] = address[0]
        return connection, address
