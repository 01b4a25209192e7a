"""Why a TLS handshake with a parent fails. gRPC often says no more than "Socket closed"."""

import asyncio
import ssl

from cryptography import x509

from fedflower.engines.grpc.addresses import Address
from fedflower.engines.grpc.certificates import Credentials, holder_of, server_name
from fedflower.engines.grpc.identity import PARENTS, Identity

SECONDS = 2.0
NOT_TLS = {"WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE", "PACKET_LENGTH_TOO_LONG"}


async def mismatch(parent: Address, credentials: Credentials | None) -> str | None:
    """Repeat the TLS handshake, and return any fault of the parent's that it reveals.

    This only explains a failure. Whom to trust is decided in gRPC's own handshake.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.set_alpn_protocols(["h2"])
    try:
        if credentials is not None:
            context.load_verify_locations(cadata=credentials.authority.decode(errors="ignore"))
        async with asyncio.timeout(SECONDS):
            _, writer = await asyncio.open_connection(parent.host, parent.port, ssl=context)
    except ssl.SSLCertVerificationError as error:
        if credentials is None:
            return "it uses TLS, and this node does not; give it --certs in place of --insecure"
        return (
            "its certificate is from another CA, out of date or not a parent's "
            f"(TLS says: {error.verify_message})"
        )
    except ssl.SSLError as error:
        if credentials is not None and error.reason in NOT_TLS:
            return "it does not use TLS; give both sides --certs, or both --insecure"
        return None
    except OSError:
        return None
    shown = writer.get_extra_info("ssl_object").getpeercert(binary_form=True)
    writer.transport.abort()
    if credentials is None:
        return None
    return _unfit(x509.load_der_x509_certificate(shown), credentials.identity, parent.host)


def _unfit(certificate: x509.Certificate, node: Identity, host: str) -> str | None:
    holder = holder_of(certificate)
    if holder is None or holder.role not in PARENTS[node.role]:
        return f"its certificate is that of {holder or 'no node'}, which cannot be {node}'s parent"
    names = {
        name
        for extension in certificate.extensions
        if isinstance(extension.value, x509.SubjectAlternativeName)
        for name in extension.value.get_values_for_type(x509.DNSName)
    }
    if not names & {server_name(node.role, host), server_name(node.role, None)}:
        return (
            f"its certificate is not for the host {host}; dial a host that it has, or run: "
            f"fedflower certs DIR --renew {holder} --host {host}"
        )
    return None
