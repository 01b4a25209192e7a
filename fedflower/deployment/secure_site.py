"""A deployed client's part in secure sums: its signatures, its ledger, and ``--min-group``."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Context, Error, Message, RecordDict

from fedflower.client.run_spec import NodeSpec
from fedflower.config.secure import KEY, secure_sums_of
from fedflower.core import files
from fedflower.deployment import discovery, relay
from fedflower.engines.grpc import certificates
from fedflower.engines.grpc.certificates import Credentials
from fedflower.engines.grpc.identity import Identity
from fedflower.engines.grpc.revocation import Revocations
from fedflower.engines.internals.flower_messages import CLIENT_APP_RAISED
from fedflower.errors import InputError, RunError, plain
from fedflower.runs.deployment import Registration
from fedflower.strategies import secure, tier

ECDSA = ec.ECDSA(hashes.SHA256())
WITHHELD = "it has --min-group, so only its own log says what went wrong"

App = Callable[[Message, Context], Message]


class CertifiedSigner(secure.Signer):
    """Signs with the client's TLS key, and believes the clients that its own CA has certified."""

    def __init__(self, credentials: Credentials, say: Callable[[str], None]) -> None:
        super().__init__(str(credentials.identity))
        self._key = serialization.load_pem_private_key(credentials.key, None)
        self._authority = x509.load_pem_x509_certificate(credentials.authority)
        self.certificate, self._revocations = credentials.certificate, Revocations(credentials, say)

    def sign(self, data: bytes) -> bytes:
        """Return this client's signature."""
        if not isinstance(self._key, ec.EllipticCurvePrivateKey):  # TLS takes other kinds too
            raise secure.ProtocolError("it needs an elliptic-curve key, as fedflower certs makes")
        return self._key.sign(data, ECDSA)

    def verify(self, name: str, certificate: bytes, data: bytes, signature: bytes) -> None:
        """Raise ``ProtocolError`` unless the client with this name has signed the data."""
        try:
            parsed = x509.load_pem_x509_certificate(certificate)
            is_ours = certificates.is_issued_by(parsed, self._authority)
        except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
            is_ours = False
        holder = certificates.holder_of(parsed) if is_ours else None
        if holder is None or holder.role != "client" or str(holder) != name:
            raise secure.ProtocolError(f"{name} has no client's certificate from this CA")
        self._revocations.read_file()
        if certificates.out_of_date(parsed) or self._revocations.is_revoked(certificate):
            raise secure.ProtocolError(f"the certificate of {name} is out of date or revoked")
        if not isinstance(key := parsed.public_key(), ec.EllipticCurvePublicKey):
            raise secure.ProtocolError(f"{name} has no elliptic-curve key")
        try:
            key.verify(signature, data, ECDSA)
        except InvalidSignature:
            raise secure.ProtocolError(f"the signature of {name} is false") from None


class FileLedger:
    """A ledger that outlasts the process, since a round is most often repeated after a crash."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._entries: dict[str, str] | None = None

    def get(self, fingerprint: str) -> str | None:
        """Return the members of the sum that an input has been in."""
        return self._read().get(fingerprint)

    def __setitem__(self, fingerprint: str, names: str) -> None:
        entries = self._read()
        with self._explained():
            files.append(self._path, f"\n{fingerprint} {names};".encode())
        entries[fingerprint] = names

    def _read(self) -> dict[str, str]:
        if self._entries is None:
            with self._explained():
                files.make_folder(self._path.parent)
                self._path.touch(files.PRIVATE_FILE)
                lines = self._path.read_text(errors="replace").splitlines()
            # A line without its end was cut off by a crash, before the reply that it stands for.
            whole = (line[:-1].partition(" ") for line in lines if line.endswith(";"))
            self._entries = {fingerprint: names for fingerprint, _, names in whole}
        return self._entries

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(
                f"cannot keep the ledger of secure sums in {self._path}: {error.strerror}. "
                "Set XDG_STATE_HOME to a folder that lasts."
            ) from None


class SecureSite:
    """Stands between a client's parent and its app, so that any app can join secure sums.

    With ``min_group``, nothing that the app says leaves the client but inside a sum of so many.
    """

    def __init__(
        self,
        identity: Identity,
        credentials: Credentials | None = None,
        min_group: int | None = None,
        say: Callable[[str], None] = print,
    ) -> None:
        self._identity, self._min_group, self._say = identity, min_group, say
        signer = ledger = None
        if credentials:
            authority = hashlib.sha256(credentials.authority).hexdigest()[:16]
            ledger = FileLedger(files.state_dir() / "secure-sums" / f"{authority}-{identity}.txt")
            signer = CertifiedSigner(credentials, say)
        self._mod = tier.SecureMod(
            signer=signer,
            min_group=min_group or secure.MIN_GROUP,
            ledger=ledger,
            across_runs=bool(min_group),
            say=say,
            warn=lambda text: say(f"Warning: {text}"),
        )

    def answer(self, message: Message, spec: NodeSpec, context: Context, app: App) -> Message:
        """Return the reply that may leave, or raise ``InputError`` if the run asks too much."""
        if not self._min_group:
            return self._mod(message, context, app)
        self._require_large_sums(message, spec, self._min_group)
        if secure.RECORD in message.content:
            return self._mod(message, context, lambda *given: self._discreetly(app, *given))
        is_discovery = discovery.is_query(message)
        if (reply := self._discreetly(app, message, context)).has_error():
            return reply
        if is_discovery:
            registration = Registration(self._identity.number, None, None)
            return discovery.registration_reply([registration], message)
        return Message(RecordDict(), reply_to=message)

    def _require_large_sums(self, message: Message, spec: NodeSpec, least: int) -> None:
        is_plain = relay.is_training(message) and secure.RECORD not in message.content
        group = secure.group_of(message.content)
        if spec.training:  # so that it is known before round 1
            sums = secure_sums_of(str(spec.training.settings.get(KEY, "no")))
            is_plain, group = is_plain or sums is None, sums.group if sums else None
        if is_plain or (group or least) < least:
            found = "no secure aggregation" if is_plain else f"groups of {group}"
            raise InputError(
                f"this client has --min-group {least}, and the run has {found}. The cloud needs "
                f"--{KEY} yes, with no group below {least}."
            )

    def _discreetly(self, app: App, message: Message, context: Context) -> Message:
        """Call the app, and keep the words of any error here: they can name files and classes."""
        try:
            reply = app(message, context)
            if not reply.has_error():
                return reply
            self._say(f"Could not answer a message: {plain(reply.error.reason or '')}")
        except InputError as error:
            self._say(f"Error: {error}")
            raise InputError(WITHHELD) from None
        except Exception as error:
            self._say(f"Could not answer a message: {type(error).__name__}: {error}")
        return Message(Error(CLIENT_APP_RAISED, WITHHELD), reply_to=message)
