"""Certificate signing requests, with which a node's private key never leaves its machine."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fedflower.core import files
from fedflower.engines.grpc import certificates
from fedflower.engines.grpc.certificates import KEY, PEM
from fedflower.engines.grpc.identity import Identity
from fedflower.errors import InputError, plain

SUFFIX, MOST_BYTES = ".csr", 2**16
NODE_IN_A_NAME = re.compile(r"cloud|(?:edge|client)-[0-9]+")


@dataclass(frozen=True)
class SigningRequest:
    """A node's name and public key, from somebody who has proved to hold the private key."""

    node: Identity
    key: ec.EllipticCurvePublicKey
    pem: bytes

    @property
    def fingerprint(self) -> str:
        """The start of the key's SHA-256, for two people to compare."""
        der = self.key.public_bytes(
            serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
        )
        return hashlib.sha256(der).digest()[:16].hex(" ", 2)

    @classmethod
    def read(cls, path: Path) -> "SigningRequest":
        """Return the request in a file, or raise ``InputError`` if it asks for anything more."""
        try:
            with path.open("rb") as file:
                request = x509.load_pem_x509_csr(file.read(MOST_BYTES))
            key, subject, asks_more = request.public_key(), request.subject, len(request.extensions)
            is_proved = request.is_signature_valid
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        except (
            *(ValueError, TypeError, UnsupportedAlgorithm),
            *(x509.InvalidVersion, x509.DuplicateExtension, x509.UnsupportedGeneralNameType),
        ):
            raise InputError(
                f"{path} is not a signing request in PEM form, or it is damaged. Give the "
                f"{SUFFIX} file that fedflower certs --request made."
            ) from None
        node = Identity.named(subject.rfc4514_string().removeprefix("CN="))
        if not is_proved:
            fault = "it is not signed by its own key, so it was changed on its way"
        elif node is None:
            fault = f"it names {plain(subject.rfc4514_string()[:80])!r}, and not one node"
        elif not (isinstance(key, ec.EllipticCurvePublicKey) and key.curve.name == "secp256r1"):
            fault = "its key is not an elliptic-curve key on P-256"
        elif asks_more:
            fault = "it asks for extensions, such as a CA's rights or host names"
        else:
            _require_named_after(node, path)
            return cls(node, key, request.public_bytes(PEM))
        raise InputError(f"{path} is refused: {fault}. Make one with fedflower certs --request.")


def make_request(folder: Path, node: Identity) -> Path:
    """Make a key in a new folder, and return the file of its request. A repeat keeps the key."""
    path = folder / f"{node}{SUFFIX}"
    files.make_folder(folder)
    with files.locked(folder):
        names = {each.name for each in folder.glob("[!.]*")}
        if not names <= {KEY, path.name} or names == {path.name}:
            raise InputError(
                f"{folder} is not empty, and no key or certificate is replaced. Give a new folder. "
                "A renewal needs no request: it is --renew, at the CA."
            )
        if not names:
            certificates.write_key(folder / KEY, certificates.new_key())
        key = certificates.read_own_key(folder / KEY)
        draft = x509.CertificateSigningRequestBuilder(certificates.common_name(str(node)))
        certificates.publish(path, draft.sign(key, hashes.SHA256()).public_bytes(PEM))
    return path


def _require_named_after(node: Identity, path: Path) -> None:
    """Have the signer state what is signed: the file's name is all that a command line shows."""
    stated = set(NODE_IN_A_NAME.findall(path.name.lower()))
    if stated != {str(node)} and (stated or node.role != "client"):
        raise InputError(
            f"{path} asks for the certificate of {node}, which its name does not say. If you mean "
            f"its sender to be {node}, rename it {node}{SUFFIX}."
        )
