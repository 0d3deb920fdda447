"""TLS contexts from PEM files. Each function raises `UsageError` for a file that will not do."""

import contextlib
import ssl
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from underrun.errors import UsageError
from underrun.settings.schema import Tls
from underrun.text import printable


def for_server(tls: Tls) -> ssl.SSLContext | None:
    if tls.cert_file is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    load_certificate(context, tls.cert_file, tls.key_file)
    if tls.client_ca_file:
        context.verify_mode = ssl.CERT_REQUIRED
        with _explained(f"the CA file {tls.client_ca_file}"):
            context.load_verify_locations(tls.client_ca_file)
    return context


def for_client(
    ca_file: Path | None, cert_file: Path | None = None, key_file: Path | None = None
) -> ssl.SSLContext:
    """Without a `ca_file`, it trusts the system's authorities."""
    with _explained(f"the CA file {ca_file}"):
        context = ssl.create_default_context(cafile=ca_file)
    if cert_file:
        load_certificate(context, cert_file, key_file)
    return context


def load_certificate(context: ssl.SSLContext, cert_file: Path, key_file: Path | None) -> None:
    def refuse_to_prompt() -> NoReturn:
        raise UsageError(
            printable(f"The key in {key_file or cert_file} has a passphrase. ")
            + "Remove it with `openssl pkey`."
        )

    with _explained(f"the certificate {cert_file} with the key in {key_file or cert_file}"):
        context.load_cert_chain(cert_file, key_file, refuse_to_prompt)


@contextlib.contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except ssl.SSLError as error:
        mismatch = error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED")
        fault = "the key is another certificate's" if mismatch else "it is not that, in PEM form"
        raise UsageError(printable(f"Cannot use {what}: {fault}. Name the right file.")) from None
    except OSError as error:
        message = f"Cannot read {what}: {error.strerror}. Name a file that this user may read."
        raise UsageError(printable(message)) from None
