"""A listening socket that bounds its connections, those in a TLS handshake too."""

import contextlib
import socket
from collections import Counter
from typing import Any

from underrun.errors import UnderrunError
from underrun.settings import Address

MAX_CONNECTIONS = 256


class Listener(socket.socket):
    """At the limit, the address with the most connections loses its oldest.

    Refusing the newest would let whoever holds idle ones keep Prometheus and probes out.
    """

    def __init__(self, address: Address) -> None:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        self._hosts: dict[socket.socket, str] = {}
        try:
            super().__init__(family, proto=socket.IPPROTO_TCP)
            self.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self.bind((address.host, address.port))
            self.listen()
        except OSError as error:
            self.close()
            raise UnderrunError(
                f"Cannot listen on {address}: {error.strerror}. "
                "Stop what uses that address, or set `listen` to another."
            ) from error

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
