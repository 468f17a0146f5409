"""Ed25519 signatures over a variant's key and whole record, which names its blobs by digest.

Public keys are passed around as the base64 of their 32 bytes.
"""

import base64
import contextlib
import os
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from stoker._errors import BuildError, SettingError
from stoker._paths import fixed, read_typed, why_unreadable
from stoker._protocol.key import digest
from stoker._protocol.messages import Variant, to_json

_PEM = re.compile(r"-----BEGIN PUBLIC KEY-----(.*?)-----END PUBLIC KEY-----", re.DOTALL)


class Signer:
    def __init__(self, path: Path) -> None:
        crypto = _crypto()
        try:
            self._key = crypto.serialization.load_pem_private_key(path.read_bytes(), None)
        except OSError as error:
            raise SettingError(f"the signing key {path} {why_unreadable(error)}") from None
        except Exception:
            self._key = None
        if not isinstance(self._key, crypto.asymmetric.ed25519.Ed25519PrivateKey):
            raise SettingError(
                f"{path} is not an Ed25519 private key in PEM without a password;"
                " make one with `openssl genpkey -algorithm ed25519`"
            )
        self.public_key = _text(self._key.public_key().public_bytes_raw())

    def sign(self, variant: Variant) -> Variant:
        signature = _text(self._key.sign(_message(variant)))
        return msgspec.structs.replace(variant, signature=signature)


def public_keys(given: str) -> tuple[str, ...]:
    """From STOKER_PUBLIC_KEY: keys in PEM or base64, or a file of them."""
    # A key in base64 is 44 characters or more, and has no dot or tilde.
    is_path = "-----" not in given and (re.search("[.~]", given) or len(given) < 44)
    if is_path or os.path.isfile(fixed(given)):
        given = read_typed(fixed(given), "STOKER_PUBLIC_KEY's file")
    if "PRIVATE KEY" in given:
        raise SettingError(
            "STOKER_PUBLIC_KEY is a private key; `openssl pkey -pubout` gives its own"
        )
    crypto, keys = _crypto(), []
    for text in _PEM.findall(given) or given.replace(",", " ").split() or [""]:
        try:
            raw = base64.b64decode("".join(text.split()), validate=True)
            key = None if len(raw) == 32 else crypto.serialization.load_der_public_key(raw)
            if key is not None and not isinstance(key, crypto.asymmetric.ed25519.Ed25519PublicKey):
                raise ValueError
        except Exception:
            raise SettingError(
                "STOKER_PUBLIC_KEY must be Ed25519 public keys in PEM or base64, or a file of them"
            ) from None
        keys.append(_text(raw if key is None else key.public_bytes_raw()))
    return tuple(keys)


def is_trusted(variant: Variant, keys: Collection[str]) -> bool:
    """Without keys, everything is."""
    if not keys or not variant.signature:
        return not keys
    crypto = _crypto()
    from cryptography.exceptions import InvalidSignature

    for key in keys:
        with contextlib.suppress(InvalidSignature, ValueError):
            public = crypto.asymmetric.ed25519.Ed25519PublicKey.from_public_bytes(
                base64.b64decode(key)
            )
            public.verify(base64.b64decode(variant.signature), _message(variant))
            return True
    return False


def trusted(variants: Iterable[Variant], keys: Collection[str]) -> list[Variant]:
    return [variant for variant in variants if is_trusted(variant, keys)]


def check(variant: Variant, blobs: Mapping[str, bytes], keys: Collection[str]) -> None:
    """The last step before native code is kept or loaded, wherever it came from."""
    if keys and not variant.signature:
        raise BuildError("the artifact is not signed, and STOKER_PUBLIC_KEY is set")
    if not is_trusted(variant, keys):
        raise BuildError("the artifact's signature does not match STOKER_PUBLIC_KEY")
    if keys and {name: digest(data) for name, data in blobs.items()} != variant.blobs:
        raise BuildError("the artifact is not the one that was signed")


def _message(variant: Variant) -> bytes:
    record = to_json(msgspec.structs.replace(variant, signature=msgspec.UNSET))
    return b"stoker variant\0" + variant.parts.key.encode() + b"\0" + record


def _text(raw: bytes) -> str:
    return base64.b64encode(raw).decode()


def _crypto() -> Any:
    """Only those who sign or check pay for the import."""
    import cryptography.hazmat.primitives.asymmetric.ed25519
    import cryptography.hazmat.primitives.serialization

    return cryptography.hazmat.primitives
