"""Tokens, TLS and limits."""

import base64
import contextlib
import signal
import socket
import ssl
from pathlib import Path

import pytest
import yaml
from calls import CONTROL, READ, call, certificate, firing
from harness import Daemon, underrun
from support import wait_until

from underrun.web.listener import MAX_CONNECTIONS

LOOKS = ("/api/v1/status", "/api/v1/captures", "/captures/")
ACTS = ("alerts", "captures", "shares/survey", "shares/order", "shares/conclusion", "shares/1/join")


def basic(password):
    return {"Authorization": "Basic " + base64.b64encode(f"me:{password}".encode()).decode()}


@pytest.fixture
def guarded(auth):
    with Daemon(auth=auth) as daemon:
        yield daemon
    assert "Traceback" not in daemon.log, daemon.log


def test_with_no_token_set_only_metrics_and_health_are_served(daemon):
    for path in LOOKS:
        answer = call(daemon.url + path, headers={"Authorization": "Bearer "})
        assert answer.status == 404 and b"auth.read_token_file" in answer.body
    assert call(f"{daemon.url}/api/v1/alerts", firing()).status == 404
    assert call(f"{daemon.url}/metrics", token=None).status == 200


def test_the_read_token_looks_and_the_control_token_acts(guarded):
    for path in LOOKS:
        statuses = [call(guarded.url + path, token=t).status for t in (None, "é", READ, CONTROL)]
        assert statuses == [401, 401, 200, 200], path
    for route in ACTS:
        url = f"{guarded.url}/api/v1/{route}"
        assert [call(url, {}, token).status for token in (None, READ)] == [401, 403], route
    assert call(f"{guarded.url}/api/v1/alerts", firing()).status == 200
    assert call(f"{guarded.url}/-/healthy", token=None).status == 200


def test_a_password_looks_and_never_acts(guarded):
    asked = call(f"{guarded.url}/captures/", token=None)
    assert asked.headers["WWW-Authenticate"].startswith("Basic")
    assert call(f"{guarded.url}/captures/", headers=basic(READ)).status == 200
    assert call(f"{guarded.url}/captures/", headers=basic("wrong")).status == 401
    assert call(f"{guarded.url}/captures/", headers={"Authorization": "Basic é="}).status == 401
    assert call(f"{guarded.url}/api/v1/alerts", firing(), headers=basic(CONTROL)).status == 403


def test_strangers_are_slowed_and_lock_nobody_out(guarded):
    url = f"{guarded.url}/api/v1/status"
    wait_until(lambda: [call(url, token="wrong").status for _ in range(10)][-1] == 429)
    assert call(url).status == 200
    assert call(f"{guarded.url}/metrics", token=None).status == 200


def test_whoever_hoards_connections_loses_the_oldest_and_keeps_nobody_out(guarded):
    host, _, port = guarded.url.removeprefix("http://").partition(":")
    with contextlib.ExitStack() as stack:

        def connect(source):
            return stack.enter_context(socket.create_connection((host, int(port)), 60, (source, 0)))

        modest = connect("127.0.0.2")
        hoard = [connect("127.0.0.1") for _ in range(MAX_CONNECTIONS + 9)]
        assert [connection.recv(1) for connection in hoard[:10]] == [b""] * 10
        assert call(f"{guarded.url}/metrics", token=None).status == 200
        modest.sendall(b"GET /-/healthy HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert modest.recv(100).startswith(b"HTTP/1.1 ")


def test_a_large_body_is_refused_whether_or_not_it_gives_its_length(guarded):
    url = f"{guarded.url}/api/v1/alerts"
    announced = call(url, b"", headers={"Content-Length": str(2**30)})
    assert announced.status == 413 and "1 MiB" in announced.json["error"]
    chunked = b"100001\r\n" + b" " * (2**20 + 1) + b"\r\n0\r\n\r\n"
    assert call(url, chunked, headers={"Transfer-Encoding": "chunked"}).status == 413


def test_what_is_not_http_leaves_no_traceback(guarded):
    host, _, port = guarded.url.removeprefix("http://").partition(":")
    with socket.create_connection((host, int(port))) as connection:
        connection.sendall(b"\x16\x03\x01 hello\r\n\r\n")
        assert b" 400 " in connection.recv(100)
    assert "route GET /api/v1/nope" in call(f"{guarded.url}/api/v1/nope").json["error"]


def test_sighup_takes_a_new_token_and_keeps_the_old_if_the_file_is_bad(guarded, auth):
    url, file = f"{guarded.url}/api/v1/status", Path(auth["read_token_file"])
    file.write_text("new\n")
    guarded.program.process.send_signal(signal.SIGHUP)
    guarded.program.wait_for("Reloaded")
    assert [call(url, token=token).status for token in (READ, "new")] == [401, 200]
    file.write_text("")
    guarded.program.process.send_signal(signal.SIGHUP)
    guarded.program.wait_for("is empty")
    assert call(url, token="new").status == 200


def test_tls_admits_only_known_clients_and_takes_a_renewed_certificate(tmp_path, auth):
    server, client, stranger = (certificate(tmp_path, name) for name in ("a", "b", "c"))

    def status(identity):
        context = ssl.create_default_context(cafile=server["cert_file"])
        if identity:
            context.load_cert_chain(*identity.values())
        return call(f"{daemon.url}/api/v1/status", context=context).status

    with Daemon(auth=auth, tls={**server, "client_ca_file": client["cert_file"]}) as daemon:
        assert status(client) == 200
        for identity in (None, stranger):
            with pytest.raises(OSError):
                status(identity)
        certificate(tmp_path, "a")
        with pytest.raises(ssl.SSLCertVerificationError):
            status(client)
        daemon.program.process.send_signal(signal.SIGHUP)
        daemon.program.wait_for("Reloaded")
        assert status(client) == 200
    assert "Traceback" not in daemon.log, daemon.log


def test_check_names_the_file_that_will_not_do(tmp_path, auth):
    one, other = certificate(tmp_path, "one"), certificate(tmp_path, "other")
    token = auth["read_token_file"]
    for settings, complaint in (
        ({"auth": {"read_token_file": "absent"}}, "Cannot read the token file"),
        ({"auth": dict.fromkeys(auth, token)}, "the same as the control token"),
        ({"tls": {"key_file": one["key_file"]}}, "Set cert_file too"),
        ({"tls": {**one, "key_file": other["key_file"]}}, "the key is another certificate's"),
        ({"tls": {**one, "client_ca_file": token}}, f"Cannot use the CA file {token}"),
        ({"webhook": {"url_file": token}}, "should hold only a URL"),
    ):
        (config := tmp_path / "settings.yaml").write_text(yaml.safe_dump(settings))
        result = underrun("serve", "--config", config, "--check")
        assert result.returncode == 2 and complaint in result.stderr, result.stderr
        assert READ not in result.stderr
