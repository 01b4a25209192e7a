"""Revocation lists: standard X.509 CRLs, whose entries also name each revoked key.

Renewing keeps a node's key, so a thief may hold an earlier certificate with another serial number.
The key's identifier covers all of those.
"""

import threading
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes

from fedflower.core import files
from fedflower.engines.grpc.certificates import Credentials
from fedflower.errors import InputError

LIST, ACCEPTED = "revoked.crl", "accepted.crl"
KEY_ID = x509.ObjectIdentifier("2.25.196548431725983462203749211638204517363")  # from a UUID
OCTET_STRING = b"\x04"


class RevocationList:
    """A list that the CA has signed. Anything else raises ``ValueError``, which says why."""

    def __init__(self, pem: bytes, authority: x509.Certificate) -> None:
        try:
            parsed = x509.load_pem_x509_crl(pem)
            self.number = parsed.extensions.get_extension_for_class(x509.CRLNumber).value.crl_number
            self.entries = list(parsed)
            self._keys = {x.value for each in parsed for x in each.extensions if x.oid == KEY_ID}
            is_signed = parsed.is_signature_valid(authority.public_key())  # type: ignore[arg-type]
        except Exception:  # its parts are read one by one, and each has its own errors
            raise ValueError("it is damaged") from None
        if parsed.issuer != authority.subject:
            raise ValueError("it is another CA's")
        if not is_signed:
            raise ValueError("it is damaged, or not signed by this CA")
        self.pem = parsed.public_bytes(serialization.Encoding.PEM)
        self._serials = {entry.serial_number for entry in self.entries}

    def __contains__(self, certificate: x509.Certificate) -> bool:
        return certificate.serial_number in self._serials or self.has_key(certificate.public_key())

    def has_key(self, key: CertificatePublicKeyTypes) -> bool:
        """Tell whether any certificate with this key has been revoked."""
        return _key_id(key) in self._keys


def signed_list(
    last: RevocationList | None,
    revoked: Sequence[x509.Certificate],
    authority: x509.Certificate,
    key: ec.EllipticCurvePrivateKey,
) -> bytes:
    """Return the list that follows ``last``, with these certificates added. It does not expire."""
    now = datetime.now(UTC)
    signer = x509.AuthorityKeyIdentifier.from_issuer_public_key(key.public_key())
    draft = (
        x509.CertificateRevocationListBuilder(revoked_certificates=last.entries if last else [])
        .issuer_name(authority.subject)
        .last_update(now)
        .next_update(authority.not_valid_after_utc)
        .add_extension(x509.CRLNumber(last.number + 1 if last else 1), critical=False)
        .add_extension(signer, critical=False)
    )
    for certificate in (each for each in revoked if last is None or each not in last):
        entry = x509.RevokedCertificateBuilder(certificate.serial_number, now)
        draft = draft.add_revoked_certificate(
            entry.add_extension(_key_id(certificate.public_key()), False).build()
        )
    return draft.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


class Revocations:
    """A parent's last good list. It keeps a copy beside its certificate, for a restart."""

    def __init__(self, credentials: Credentials | None, say: Callable[[str], None]) -> None:
        self._folder = credentials.folder if credentials else None
        self._authority = credentials and x509.load_pem_x509_certificate(credentials.authority)
        self._say, self._lock = say, threading.Lock()
        self._list: RevocationList | None = None
        self._offered: dict[str, bytes] = {}
        faults = [self._read(ACCEPTED), self._read(LIST)]
        if self._list is None and (fault := next(filter(None, faults), None)):
            raise InputError(f"{fault}, and there is no earlier one. Put a good {LIST} there.")

    @property
    def pem(self) -> bytes:
        """The list in force, or nothing."""
        return self._list.pem if self._list else b""

    def is_revoked(self, certificate: bytes) -> bool:
        """Tell whether a certificate, in PEM, is on the list."""
        return self._list is not None and x509.load_pem_x509_certificate(certificate) in self._list

    def read_file(self) -> None:
        """Take up the folder's ``revoked.crl``, if it has changed."""
        self._read(LIST)

    def offer(self, pem: bytes, source: str) -> str | None:
        """Take up a list, unless it is damaged, older or another CA's; then return and say why."""
        with self._lock:
            if not self._authority or self._offered.get(source) == pem:
                return None
            self._offered[source], last = pem, self._list
            try:
                new = RevocationList(pem, self._authority)
                if last and new.pem != last.pem and new.number <= last.number:
                    raise ValueError(f"its number is {new.number}, no newer than {last.number}")
            except ValueError as error:
                fault = f"The revocation list {source} is refused: {error}"
                self._say(f"{fault}. The last good one stays" if last else fault)
                return fault
            if last is None or new.pem != last.pem:
                self._list = new
                self._say(
                    f"Revocation list {new.number} is in force, with {len(new.entries)} key(s)"
                )
                self._keep(new.pem)
        return None

    def _read(self, name: str) -> str | None:
        if self._folder is None or not (path := self._folder / name).exists():
            return None
        try:
            return self.offer(path.read_bytes(), str(path))
        except OSError:
            return self.offer(b"", str(path))

    def _keep(self, pem: bytes) -> None:
        try:
            path = Path(self._folder or "", ACCEPTED)
            if self._folder and not (path.exists() and path.read_bytes() == pem):
                files.replace(path, pem)
        except OSError as error:
            self._say(f"Warning: cannot keep the list in {self._folder} ({error.strerror})")


def _key_id(key: CertificatePublicKeyTypes) -> x509.UnrecognizedExtension:
    digest = x509.SubjectKeyIdentifier.from_public_key(key).digest
    return x509.UnrecognizedExtension(KEY_ID, OCTET_STRING + bytes([len(digest)]) + digest)
