import io
from contextlib import suppress

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from hypothesis import given
from hypothesis import strategies as st

from fedflower.engines.grpc.codec import Assembly, Packet, Size
from fedflower.engines.grpc.protocol import ProtocolError
from fedflower.engines.internals.flower_messages import assume_identity
from tests.engines.grpc.peers import CLIENT, frames_of, message_to


@pytest.fixture(autouse=True, scope="module")
def _identity():
    assume_identity(1)


def assemble(frames):
    assembly = Assembly(frames[0])
    for frame in frames:
        assembly.add(frame)
    return assembly


@pytest.mark.parametrize("frame_bytes", [26, 27, 100, 2**20])
def test_a_message_is_the_same_however_it_is_cut(frame_bytes):
    arrays = {
        "z": Array(np.linspace(0, 1, 60).reshape(3, 20).T),
        "count": Array(np.array(7)),
        "none": Array(np.zeros((0, 2), np.float16)),
        "opaque": Array("", (), "own", b""),
    }
    content = RecordDict(
        {
            "config": ConfigRecord({"text": "é", "big": 2**63, "raw": b"\0", "list": [True]}),
            "b": ArrayRecord(arrays),
            "metrics": MetricRecord({"loss": 0.1, "list": [1, 2]}),
            "a": ArrayRecord([np.ones(3)]),
        }
    )
    message = Message(content, 5, "train.custom", group_id="g")
    frames = frames_of(message, 9, frame_bytes)
    arrived = assemble(frames)
    assert max(map(len, frames)) <= frame_bytes
    assert (arrived.number, arrived.missing) == (9, 0)
    assert arrived.message.metadata == message.metadata
    assert arrived.message.content.object_id == content.object_id
    assert list(arrived.message.content["b"].items()) == list(arrays.items())


def test_an_error_travels():
    reply = Message(Error(2, "why"), reply_to=message_to(CLIENT))
    assert assemble(frames_of(reply)).message.error == Error(2, "why")


def test_packing_shares_the_arrays_bytes():
    message = message_to(CLIENT, 1000)
    packet = Packet.of(message)
    assert packet.arrays[0] is message.content["arrays"]["w"].data
    assert len(packet.outline) < 200


def test_the_limit_is_three_times_the_request_and_a_mebibyte():
    assert Size(30 + 2**20, 300 + 2**20).excess_over(Size(10, 100)) is None
    assert "bytes of arrays" in Size(0, 301 + 2**20).excess_over(Size(10, 100))
    assert "bytes of other records" in Size(31 + 2**20, 0).excess_over(Size(10, 10**9))


def npy(write):
    write(file := io.BytesIO())
    return file.getvalue()


HUGE = {"descr": "<f8", "fortran_order": False, "shape": (10**9,)}


@pytest.mark.parametrize(
    ("dtype", "shape", "data"),
    [
        ("float64", (10**9,), npy(lambda f: np.lib.format.write_array_header_1_0(f, HUGE))),
        ("object", (1,), npy(lambda f: np.save(f, np.array([{}]), allow_pickle=True))),
    ],
    ids=["header asks for 8 GB", "pickle"],
)
def test_an_unsound_array_is_refused(dtype, shape, data):
    record = ArrayRecord({"w": Array(dtype, shape, "numpy.ndarray", data)})
    frames = frames_of(Message(RecordDict({"arrays": record}), 5, "train"))
    with pytest.raises(ProtocolError, match="array 'w' is not a valid"):
        assemble(frames)


@given(st.integers(0, 400), st.integers(0, 30), st.binary(max_size=30))
def test_a_damaged_frame_raises_nothing_but_a_protocol_error(start, length, patch):
    (frame,) = frames_of(message_to(CLIENT, text="a"))
    with suppress(ProtocolError):
        arrived = assemble([frame[:start] + patch + frame[start + length :]])
        assert arrived.missing > 0 or arrived.message.has_content() or arrived.message.has_error()
