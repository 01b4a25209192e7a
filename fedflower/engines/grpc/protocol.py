"""The wire protocol: one stream of frames for each node, used in turns.

The node dials, and states its name and version. The parent sends ``WELCOME``, or ends the call
with a status that says why not. Once the node is ``READY``, the parent sends a message, and the
next only after the reply. So messages queue at the parent, which can drop one that nobody waits
for any longer, and any frame out of turn is a fault.
"""

from fedflower.errors import plain

VERSION = "2"  # of the frames and of all that messages carry; both sides must have the same
RUN_ID = 1  # of the messages that a node builds; a client takes the real one from the run's spec
SERVICE, METHOD = "fedflower.Parent", "Join"
PROBE = "Probe"  # a call that asks whether the parent is at work, without joining it
VERSION_KEY, NAME_KEY = "fedflower-protocol", "fedflower-node"

# A frame's first byte.
BEGIN, MORE = b"B", b"M"  # a message's first frame, and its others
READY = b"R"  # from a node: it has no work left from an earlier connection
WELCOME = b"W"
PAUSE, CONTINUE = b"P", b"C"  # within a message, between two bursts of its frames
WITHDRAWN = b"X"  # the rest of this message will not come
GOODBYE = b"G"  # the run is over; a stream that merely ends does not mean that
DISMISSED = b"D"  # followed by the reason
HEARTBEAT = b"H"  # a probe from an edge that has joined

FRAME_BYTES = 2**20
PING_SECONDS, PING_TIMEOUT_SECONDS = 10.0, 20.0
# Where another edge could take over, nodes also probe their parent over a second connection, and
# silence there counts much sooner than a missing ping.
HEARTBEAT_SECONDS, SILENCE_SECONDS = 1.0, 6.0
PARTING_SECONDS = 5.0  # how long a final frame may take to arrive
MAX_REASON = 2000


class ProtocolError(Exception):
    """The peer sent something that it should not have. The text says what."""


def options() -> list[tuple[str, int | str]]:
    """Return the gRPC options of both sides."""
    return [
        ("grpc.max_receive_message_length", FRAME_BYTES),
        ("grpc.compression_enabled_algorithms_bitset", 1),  # none, so a frame cannot swell
        # gRPC's own threads answer pings, however long Python is busy.
        ("grpc.keepalive_time_ms", round(1000 * PING_SECONDS)),
        ("grpc.keepalive_timeout_ms", round(1000 * PING_TIMEOUT_SECONDS)),
        ("grpc.http2.ping_timeout_ms", round(1000 * PING_TIMEOUT_SECONDS)),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.min_ping_interval_without_data_ms", round(500 * PING_SECONDS)),
        ("grpc.http2.max_ping_strikes", 0),
    ]


def words(text: object) -> str:
    """Return a peer's text as one short line that is safe to print."""
    return plain(" ".join(str(text)[:MAX_REASON].split()))
