"""Encryption that needs no set-up: TLS keyed by a token, and a way to hand a token over.

The daemon and its clients derive the same certificate authority from the token. So a client knows
that the daemon has the token before sending it, and no certificate has to be copied or renewed. A
second certificate is derived from the owner's secret in the same way. A client chooses between the
two certificates by the TLS server name.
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
_VALID_FROM = datetime.datetime(2020, 1, 1)
_VALID_UNTIL = datetime.datetime(2200, 1, 1)
_NONCE = bytes(12)  # a fixed nonce is safe, because each key seals only one message


@functools.lru_cache(maxsize=16)
def _authority_key(token: str) -> ec.EllipticCurvePrivateKey:
    # Anyone can test guesses against the certificate, so each guess is made costly.
    scrypt = Scrypt(salt=_AUTHORITY.encode(), length=31, n=1 << 14, r=8, p=1)
    secret = scrypt.derive(token.encode())
    # With 31 bytes and the 1 added, the key is above 0 and below the order of the curve.
    return ec.derive_private_key(int.from_bytes(secret, "big") + 1, ec.SECP256R1())


def _certificate(
    token: str, subject: str, key: ec.EllipticCurvePublicKey, extension: x509.ExtensionType
) -> bytes:
    """Return a PEM certificate for `key`, signed by the token's authority."""
    builder = x509.CertificateBuilder(
        issuer_name=x509.Name.from_rfc4514_string(f"CN={_AUTHORITY}"),
        subject_name=x509.Name.from_rfc4514_string(f"CN={subject}"),
        public_key=key,
        serial_number=x509.random_serial_number(),
        not_valid_before=_VALID_FROM,
        not_valid_after=_VALID_UNTIL,
    ).add_extension(extension, critical=True)
    return builder.sign(_authority_key(token), hashes.SHA256()).public_bytes(_PEM)


@functools.lru_cache(maxsize=16)
def authority(token: str) -> bytes:
    """Return the certificate that a client with this token trusts."""
    key = _authority_key(token).public_key()
    return _certificate(token, _AUTHORITY, key, x509.BasicConstraints(ca=True, path_length=0))


def server_identity(token: str, name: str) -> tuple[bytes, bytes]:
    """Return a new key for a daemon, and its certificate."""
    key = ec.generate_private_key(ec.SECP256R1())
    names = x509.SubjectAlternativeName([x509.DNSName(name)])
    pem = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return pem, _certificate(token, name, key.public_key(), names)


class KeyPair:
    """Receives a token over a channel that others may be able to read, such as Ray's."""

    def __init__(self) -> None:
        self._key = X25519PrivateKey.generate()
        self.public = self._key.public_key().public_bytes_raw()

    def _cipher(self, peer_public: bytes) -> ChaCha20Poly1305:
        shared = self._key.exchange(X25519PublicKey.from_public_bytes(peer_public))
        hkdf = HKDF(hashes.SHA256(), length=32, salt=None, info=b"seedsched token")
        return ChaCha20Poly1305(hkdf.derive(shared))

    def unseal(self, sealed: bytes) -> str:
        """Decrypt a token that was sealed with this pair's `public` key."""
        sender_public = sealed[: len(self.public)]
        ciphertext = sealed[len(self.public) :]
        return self._cipher(sender_public).decrypt(_NONCE, ciphertext, None).decode()

    @classmethod
    def seal(cls, token: str, public: bytes) -> bytes:
        """Encrypt a token, which only the pair with that `public` key can unseal."""
        sender = cls()
        return sender.public + sender._cipher(public).encrypt(_NONCE, token.encode(), None)
