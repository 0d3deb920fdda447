"""Tokens: the control token may do anything, and the read token may only look."""

import base64
import hmac
from typing import Literal

from underrun.errors import UsageError
from underrun.settings import read_token
from underrun.settings.schema import Auth

Role = Literal["control", "read"]
Tokens = dict[Role, bytes]


def read_tokens(auth: Auth) -> Tokens:
    tokens: Tokens = {}
    if auth.control_token_file:
        tokens["control"] = read_token(auth.control_token_file).encode()
    if auth.read_token_file:
        tokens["read"] = read_token(auth.read_token_file).encode()
    if len(set(tokens.values())) < len(tokens):
        raise UsageError(
            "The read token is the same as the control token, so whoever may look could capture. "
            "Make another with `openssl rand -hex 32`."
        )
    return tokens


def role_of(authorization: str, tokens: Tokens) -> Role | None:
    """Browsers resend a Basic password unasked, for any site's form, so it only ever reads."""
    scheme, _, value = authorization.partition(" ")
    # Alertmanager sends its token file as it is, with any byte-order mark.
    scheme, given = scheme.lower(), value.strip("\ufeff ").encode(errors="replace")
    if scheme == "basic":
        try:
            given = base64.b64decode(given).partition(b":")[2]
        except ValueError:
            return None
    elif scheme != "bearer":
        return None
    for role, token in tokens.items():
        if hmac.compare_digest(given, token):
            return role if scheme == "bearer" else "read"
    return None
