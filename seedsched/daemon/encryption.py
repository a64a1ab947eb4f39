"""Encryption that needs no set-up: TLS keyed by a token, and a way to hand a token over.

Both ends derive one certificate authority from the token. So a client knows that the daemon has the
token before it sends its own, and no certificate has to be copied or renewed. The owner's
secret keys a second certificate in the same way, which a client asks for by its name.
"""

from __future__ import annotations

import datetime
import functools

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

_AUTHORITY = "seedsched token authority"
_PEM = serialization.Encoding.PEM
_VALID = datetime.datetime(2020, 1, 1), datetime.datetime(2200, 1, 1)
_NONCE = bytes(12)  # each key seals one message


@functools.lru_cache(maxsize=16)
def _authority_key(token: str) -> ec.EllipticCurvePrivateKey:
    # Anyone can test guesses against the certificate, so each guess is made costly.
    secret = Scrypt(_AUTHORITY.encode(), 31, n=1 << 14, r=8, p=1).derive(token.encode())
    return ec.derive_private_key(int.from_bytes(secret, "big") + 1, ec.SECP256R1())


def _certificate(
    token: str, subject: str, key: ec.EllipticCurvePublicKey, extension: x509.ExtensionType
) -> bytes:
    issuer, name = (x509.Name.from_rfc4514_string(f"CN={each}") for each in (_AUTHORITY, subject))
    draft = x509.CertificateBuilder(issuer, name, key, x509.random_serial_number(), *_VALID)
    signed = draft.add_extension(extension, True).sign(_authority_key(token), hashes.SHA256())
    return signed.public_bytes(_PEM)


@functools.lru_cache(maxsize=16)
def authority(token: str) -> bytes:
    """Return the certificate that a client with this token trusts."""
    key = _authority_key(token).public_key()
    return _certificate(token, _AUTHORITY, key, x509.BasicConstraints(True, 0))


def server_identity(token: str, name: str) -> tuple[bytes, bytes]:
    """Return a new key for a daemon, and its certificate."""
    key = ec.generate_private_key(ec.SECP256R1())
    names = x509.SubjectAlternativeName([x509.DNSName(name)])
    pem = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return pem, _certificate(token, name, key.public_key(), names)


class KeyPair:
    """Passes one token over a channel that others can read, as Ray's can be."""

    def __init__(self) -> None:
        self._key = X25519PrivateKey.generate()
        self.public = self._key.public_key().public_bytes_raw()

    def _cipher(self, other: bytes) -> ChaCha20Poly1305:
        shared = self._key.exchange(X25519PublicKey.from_public_bytes(other))
        return ChaCha20Poly1305(HKDF(hashes.SHA256(), 32, None, b"seedsched token").derive(shared))

    def unseal(self, sealed: bytes) -> str:
        sender, text = sealed[: len(self.public)], sealed[len(self.public) :]
        return self._cipher(sender).decrypt(_NONCE, text, None).decode()

    @classmethod
    def seal(cls, token: str, public: bytes) -> bytes:
        """Encrypt a token, which only the pair with that `public` key can unseal."""
        sender = cls()
        return sender.public + sender._cipher(public).encrypt(_NONCE, token.encode(), None)
