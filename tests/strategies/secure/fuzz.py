"""A seeded fuzzer of both sides' parsers: python -m tests.strategies.secure.fuzz SECONDS [SEED].

It changes one message of a real sum, and gives it to the side that was about to read it. The seed
fixes the changes; the keys are fresh, as always. Anything but an answer or a refusal is a fault.
"""

import copy
import json
import random
import sys
import time
from collections import Counter

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict

from strategies.secure import RECORD, messages
from strategies.tier import Range, Statistics
from tests.strategies.nodes import record as record_of
from tests.strategies.secure.parties import STEPS, Clients, one_round, step_of, whole_numbers

ODD = (
    *(None, True, -1, 0, 1, 2, 3, 98, 99, 1024, -1072, 2**63, 10**400, 0.5, float("nan")),
    *("", "0", "zz", "00" * 16, "00" * 32, "ff" * 32, "\x1b[2J", "\ud800", "client-1", *STEPS),
    *([], {}, [0] * 200, [[[]]], [None] * 3, [1024] * 3, {"0": "00"}, {"-1": ""}, ["client-0"]),
)
DECLARED = Statistics({"sums": Range((2,), 0, 10)})


def changed_json(value, rng):
    if isinstance(value, dict | list) and value and rng.random() < 0.85:
        value = copy.copy(value)
        key, other = rng.choices(list(value) if isinstance(value, dict) else range(len(value)), k=2)
        if (luck := rng.random()) < 0.1:
            del value[key]
        elif luck < 0.2:
            value[key] = value[other]
        elif luck < 0.3 and isinstance(value, dict):
            value[str(rng.choice(ODD))] = value[key]
        elif luck < 0.3:
            value.append(value[key])
        else:
            value[key] = changed_json(value[key], rng)
        return value
    if isinstance(value, str) and len(value) > 20 and rng.random() < 0.7:
        at = rng.randrange(len(value))
        return value[:at] + rng.choice("0123456789abcdef") + value[at + 1 :]
    return rng.choice(ODD)


def changed_bytes(data, rng):
    at = rng.randrange(len(data) + 1)
    inserted = rng.choice([rng.randbytes(rng.randrange(4)), data[at : at + 40], b"[" * 5000])
    return data[:at] + inserted + data[at + rng.choice([0, 1, 1, 30, len(data)]) :]


def changed(content, rng):
    content = copy.deepcopy(content)
    name = RECORD if RECORD in content and rng.random() < 0.85 else rng.choice(list(content))
    record, luck = content[name], rng.random()
    if luck < 0.03:
        del content[name]
    elif luck < 0.08:
        others = ConfigRecord({"json": rng.choice([1, "{}", [b""]])}), MetricRecord({"json": 1})
        del content[name]
        content[name] = rng.choice([*others, ArrayRecord(), ConfigRecord()])
    elif isinstance(record, ArrayRecord):
        key = rng.choice(list(record))
        if luck < 0.6:
            record[key].data = changed_bytes(record[key].data, rng)
        else:
            dtype = rng.choice(["u1", "u4", "i8", "u8", ">u4", "f4", "c8", "?"])
            record[key] = Array(np.ones(rng.choice([record[key].shape, 0, (2, 4)]), dtype))
    elif isinstance(data := record.get("json"), bytes | str):
        raw = data if isinstance(data, bytes) else data.encode()
        if luck < 0.3:
            raw = changed_bytes(raw, rng)
        else:
            raw = json.dumps(changed_json(json.loads(raw), rng)).encode()
        record["json"] = raw if isinstance(data, bytes) else raw.decode(errors="replace")
    return content


class Fuzzed(Clients):
    """At one step, a client gets many changed requests, and then the edge one changed reply."""

    def __init__(self, rng, outcomes):
        sums = {k: {"sums": np.ones(2, np.float32)} for k in range(4)}
        super().__init__(whole_numbers(4), statistics=sums, dies_at={3: rng.choice([0, *STEPS])})
        self._rng, self._outcomes = rng, outcomes
        self._target = rng.choice(STEPS), rng.randrange(3) + 2

    def _train(self, message, context):
        message.content = RecordDict({"arrays": record_of(w=np.zeros(8, np.float32))})
        return super()._train(message, context)

    def _answer(self, message):
        step, node = step_of(message), message.metadata.dst_node_id
        if (step, node) != self._target:
            return super()._answer(message)
        for _ in range(40):
            request = Message(changed(message.content, self._rng), node, "train")
            messages.reply_bytes(request.content), messages.group_of(request.content)
            if RECORD in request.content:  # or else it is no message of the protocol's
                reply = self._app(request, copy.deepcopy(self._contexts[node]))
                self._outcomes[
                    f"request, {step}, {'refused' if reply.has_error() else 'taken'}"
                ] += 1
        self._outcomes[f"reply, {step}"] += 1
        return Message(changed(super()._answer(message).content, self._rng), reply_to=message)


def fuzz(seed, goes_on):
    rng, outcomes = random.Random(seed), Counter()
    while goes_on(outcomes):
        change, _ = one_round(Fuzzed(rng, outcomes), statistics=DECLARED)
        assert np.isfinite(change).all()
    return outcomes


if __name__ == "__main__":
    end = float(sys.argv[1])  # in processor time
    found = fuzz(int(sys.argv[2]) if sys.argv[2:] else 1, lambda _: time.process_time() < end)
    for kind, count in sorted(found.items()):
        print(f"{count:8,}  {kind}")
    print(f"{found.total():8,}  messages in {time.process_time():.0f} s of processor time")
