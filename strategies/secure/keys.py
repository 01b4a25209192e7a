"""The primitives: X25519, HKDF, AES-CTR for masks, AES-GCM for shares, and Shamir's sharing.

Each secret is 128 random bits, as much as the curve offers, and is used in one sum only.
"""

from collections.abc import Mapping

import numpy as np
from Crypto.Protocol.SecretSharing import Shamir
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from .fixed_point import Words
from .messages import ProtocolError

DOMAIN = b"fedflower secure aggregation: "  # so that no signature is worth anything elsewhere
NONCE = bytes(12)  # each key seals one message
BLOCK = 2**14  # words that stay in the cache


class Signer:
    """Signs with a client's certificate, and checks its peers' signatures.

    This base class has no certificate, and accepts any peer. That protects against a parent that
    follows the protocol, but not against one that poses as other clients.
    """

    certificate = b""

    def __init__(self, name: str) -> None:
        self.name = name

    def sign(self, data: bytes) -> bytes:
        """Return this client's signature."""
        return b""

    def verify(self, name: str, certificate: bytes, data: bytes, signature: bytes) -> None:
        """Raise ``ProtocolError`` unless the client with this name has signed the data."""


class KeyPair:
    """The X25519 key pair that follows from a secret."""

    def __init__(self, secret: bytes) -> None:
        self._private = X25519PrivateKey.from_private_bytes(_derive(secret, b"key pair"))
        self.public = self._private.public_key().public_bytes_raw()

    def agree(self, public: bytes) -> bytes:
        """Return the secret that this pair has in common with another."""
        try:
            return self._private.exchange(X25519PublicKey.from_public_bytes(public))
        except ValueError:
            raise ProtocolError("a public key is degenerate") from None


def seal(secret: bytes, route: bytes, data: bytes) -> bytes:
    """Encrypt one message. ``route`` names the group, the sender and the recipient."""
    return AESGCM(_derive(secret, b"shares" + route)).encrypt(NONCE, data, route)


def unseal(secret: bytes, route: bytes, sealed: bytes) -> bytes | None:
    """Return what was sealed for this route, or None if it is anything else."""
    try:
        return AESGCM(_derive(secret, b"shares" + route)).decrypt(NONCE, sealed, route)
    except InvalidTag:
        return None


def apply_mask(words: Words, secret: bytes, view: bytes, *, adds: bool) -> None:
    """Add or subtract a secret's mask. It cancels only among those who have the same ``view``."""
    key = algorithms.AES(_derive(secret, b"mask" + view))
    stream, zeros = Cipher(key, modes.CTR(bytes(16))).encryptor(), memoryview(bytes(8 * BLOCK))
    operation = np.add if adds else np.subtract
    for array in words:
        for start in range(0, len(array), BLOCK):
            block = array[start : start + BLOCK]
            mask = np.frombuffer(stream.update(zeros[: block.nbytes]), block.dtype)
            operation(block, mask, out=block)


def split(secret: bytes, threshold: int, members: int) -> list[bytes]:
    """Return a share for each place. Fewer than ``threshold`` of them tell nothing."""
    return [share for _, share in Shamir.split(threshold, members, secret, ssss=False)]


def combine(shares: Mapping[int, bytes]) -> bytes:
    """Return the secret, given a threshold of shares by their holders' places."""
    return Shamir.combine([(place + 1, share) for place, share in shares.items()], ssss=False)


def _derive(secret: bytes, purpose: bytes) -> bytes:
    return HKDF(SHA256(), 32, None, DOMAIN + purpose).derive(secret)
