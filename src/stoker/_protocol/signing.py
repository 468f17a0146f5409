"""Ed25519 signatures. Each message begins with its purpose, so that none can pass for another.

A variant's is over its key and whole record, which names its blobs by digest. Public keys are
passed around as the base64 of their 32 bytes.
"""

import base64
import contextlib
import os
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, NoReturn

import msgspec

from stoker._errors import BuildError, SettingError
from stoker._paths import fixed, read_typed
from stoker._protocol.key import digest
from stoker._protocol.messages import Variant, to_json

Purpose = Literal["variant", "trace", "verdict", "bundle"]
SIGNATURE_BYTES = 64
_PEM = re.compile(r"-----BEGIN PUBLIC KEY-----(.*?)-----END PUBLIC KEY-----", re.DOTALL)
_PRIVATE_PEM = re.compile(r"-----BEGIN PRIVATE KEY-----(.*?)-----END PRIVATE KEY-----", re.DOTALL)


class Signer:
    """A private key, from a file or from its PEM text. Only its public half can be shown."""

    def __init__(self, given: Path | str, what: str = "the signing key") -> None:
        if isinstance(given, Path):
            given, what = read_typed(given, what), f"{what} {given}"
        crypto = _crypto()
        self._key: Any = None
        with contextlib.suppress(Exception):
            # A variable of one line has spaces or `\n` where the file had line ends.
            body = "".join(_PRIVATE_PEM.findall(given)[0].replace("\\n", " ").split())
            self._key = crypto.serialization.load_der_private_key(base64.b64decode(body), None)
        if not isinstance(self._key, crypto.asymmetric.ed25519.Ed25519PrivateKey):
            raise SettingError(
                f"{what} is not an Ed25519 private key in PEM without a password;"
                " make one with `openssl genpkey -algorithm ed25519`"
            )
        self.public_key = _text(self._key.public_key().public_bytes_raw())

    def vouch(self, purpose: Purpose, message: bytes) -> bytes:
        """The signature, which is the same each time."""
        signature: bytes = self._key.sign(_framed(purpose, message))
        return signature

    def sign(self, variant: Variant) -> Variant:
        signature = _text(self.vouch("variant", _message(variant)))
        return msgspec.structs.replace(variant, signature=signature)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Signer) and other.public_key == self.public_key

    def __hash__(self) -> int:
        return hash(self.public_key)

    def __repr__(self) -> str:
        return f"Signer(public_key={self.public_key!r})"

    def __deepcopy__(self, _: object) -> "Signer":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a private key is never pickled")


def publish_key(given: str) -> Signer:
    """From STOKER_PUBLISH_KEY. No error quotes what may be the key itself."""
    # Unlike most paths, a key has no dot or tilde.
    if "-----" not in given and (re.search("[.~]", given) or os.path.exists(fixed(given))):
        return Signer(fixed(given), "STOKER_PUBLISH_KEY's file")
    return Signer(given, "STOKER_PUBLISH_KEY names no file, and")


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


def is_vouched(purpose: Purpose, message: bytes, signature: bytes, keys: Iterable[str]) -> bool:
    """Whether one of the keys signed it. Without keys, none did."""
    from cryptography.exceptions import InvalidSignature

    public = _crypto().asymmetric.ed25519.Ed25519PublicKey.from_public_bytes
    for key in keys:
        with contextlib.suppress(InvalidSignature, ValueError):
            public(base64.b64decode(key)).verify(signature, _framed(purpose, message))
            return True
    return False


def is_trusted(variant: Variant, keys: Collection[str]) -> bool:
    """Without keys, everything is."""
    if not keys or not variant.signature:
        return not keys
    try:
        signature = base64.b64decode(variant.signature)
    except ValueError:
        return False
    return is_vouched("variant", _message(variant), signature, keys)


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
    return variant.parts.key.encode() + b"\0" + record


def _framed(purpose: Purpose, message: bytes) -> bytes:
    return f"stoker {purpose}\0".encode() + message


def _text(raw: bytes) -> str:
    return base64.b64encode(raw).decode()


def _crypto() -> Any:
    """Only those who sign or check pay for the import."""
    import cryptography.hazmat.primitives.asymmetric.ed25519
    import cryptography.hazmat.primitives.serialization

    return cryptography.hazmat.primitives
