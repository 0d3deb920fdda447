"""Plays the daemon, and has every agent that connects captured again and again.

A real daemon analyses each capture before the next, and would reach a tenth as many tests.
"""

import contextlib
import socketserver
import threading
import time

from underrun import protocol

FLAGS = ("stacks", "shapes", "memory", "flops")


class Orderer(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True

    def __init__(self, path, chance):
        super().__init__(str(path), Conversation)
        self.chance, self.traces, self.failures = chance, 0, set()
        threading.Thread(target=self.serve_forever, daemon=True).start()


class Conversation(socketserver.BaseRequestHandler, protocol.Endpoint):
    def handle(self):
        with contextlib.suppress(ConnectionError):
            while True:
                if isinstance(message := self.receive(), dict):
                    self._take(message)

    def send_frame(self, data):
        self.request.sendall(data)

    def _read_some(self, count):
        return self.request.recv(count)

    def _take(self, message):
        server, chance = self.server, self.server.chance
        server.failures.update(message.get("problems", ()))
        if "profiler failed" in (message.get("note") or ""):
            server.failures.add(message["note"])
        server.traces += message.get("kind") == "trace"
        if message["type"] in ("hello", "captured"):
            time.sleep(chance.uniform(0, 0.1))
            flags = {flag: chance.random() < 0.6 for flag in FLAGS}
            steps = chance.choice((1, 5, 50, 500))
            self.send({"type": "capture", "id": "id", "steps": steps, "events": 50_000, **flags})
