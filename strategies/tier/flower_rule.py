"""The Flower strategy adapter: it calls a strategy's hooks on updates that have been checked.

The strategy sees only float arrays, node ids that follow client ids, and seeded global
generators, so a run with it is as repeatable as any other. The exception is a privacy
wrapper: whoever knows the seed could subtract noise that follows it.
"""

import contextlib
import random
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from .. import internals
from ..errors import BadReplyError, RoundError
from ..messaging import Arrays, ModelSpec, from_record, to_record
from ..messaging.metrics import COUNT_KEY
from ..rules import Vector, name_of
from ..rules.means import WeightedMean
from ..sampling import stream
from .update import Update

FIRST_NODE_ID = internals.SUPERLINK_NODE_ID + 1
PATIENCE = 5.0  # seconds for which a strategy may wait for nodes that will never come


class Request(NamedTuple):
    """What a strategy wants to send a child: a config, and arrays if not the tier's model."""

    config: dict[str, Any]
    arrays: Arrays | None


class _Nodes:
    """As much of a Grid as a strategy needs to sample from."""

    def __init__(self, ids: Iterable[int]) -> None:
        self._ids = list(ids)
        self._asked: list[float] = []

    def get_node_ids(self) -> list[int]:
        self._asked.append(time.monotonic())
        if len(self._asked) > PATIENCE and self._asked[-1] - self._asked[0] > PATIENCE:
            raise TimeoutError(f"it waits for more nodes than the {len(self._ids)} there are")
        return list(self._ids)


class FlowerAdapter:
    """One strategy as the aggregator of one tier. ``configure`` begins each of its steps."""

    def __init__(self, strategy: Strategy, tier: str, seed: int) -> None:
        self.strategy, self._tier, self._seed = strategy, tier, seed
        self._hides_noise = internals.unwrapped(strategy) is not strategy
        self.config_keys: set[str] = set()
        self._step = 0
        self._nodes: dict[str, int] = {}
        self._shown = ModelSpec({"": np.zeros(0)})

    def disable_sampling(self) -> None:
        """Have the strategy take every node that it is shown, however few."""
        inner = internals.unwrapped(self.strategy)
        for name in internals.SAMPLING:
            if hasattr(inner, name):
                setattr(inner, name, 1)

    def configure(
        self,
        kind: str,
        step: int,
        model: Arrays,
        spec: ModelSpec,
        children: Mapping[str, int],
        config: Mapping[str, Any],
    ) -> dict[str, Request]:
        """Call ``configure_train`` or ``configure_evaluate``, and return each child's request."""
        self._step = step
        self._nodes = {name: FIRST_NODE_ID + number for name, number in children.items()}
        # A server optimiser or added noise could make a variance negative.
        hidden = () if internals.only_averages(self.strategy) else spec.buffers
        shown = {name: model[name] for name in spec.spans if name not in hidden}
        self._shown, record = ModelSpec(shown), to_record(shown)
        names = {node: name for name, node in self._nodes.items()}
        internals.forget_model(self.strategy)
        with self._calling(f"configure_{kind}") as hook:
            grid = cast("Grid", _Nodes(names))
            return {
                names[message.metadata.dst_node_id]: self._request(message.content, record)
                for message in hook(step, record, ConfigRecord(dict(config)), grid)
            }

    def combine(
        self, models: list[Vector], senders: Sequence[Update], spec: ModelSpec
    ) -> Vector | None:
        """Call ``aggregate_train``, and return the new model's vector, if it made one."""
        result = np.empty(spec.size)
        for name in spec.spans.keys() - self._shown.spans.keys():
            parts = [model[spec.spans[name]] for model in models]
            result[spec.spans[name]] = WeightedMean()(parts, [s.weight for s in senders])
        replies = self._replies(MessageType.TRAIN, senders)
        for reply in replies:
            model = models.pop(0)  # one at a time, so that memory holds each model once
            arrays = {
                name: model[spec.spans[name]].reshape(shape).astype(spec.dtypes[name])
                for name, shape in self._shown.shapes.items()
            }
            reply.content[getattr(self.strategy, "arrayrecord_key", "arrays")] = to_record(arrays)
        with self._calling("aggregate_train") as hook:
            record, _ = hook(self._step, replies)
            if record is None:
                return None
            for name, array in self._checked(record, finite=False).items():
                result[spec.spans[name]] = array.reshape(-1)
        return result

    def evaluate(self, updates: Sequence[Update]) -> MetricRecord | None:
        """Call ``aggregate_evaluate``."""
        with self._calling("aggregate_evaluate") as hook:
            metrics = hook(self._step, self._replies(MessageType.EVALUATE, updates))
            return None if metrics is None else MetricRecord(dict(metrics))

    def _request(self, content: RecordDict, model: ArrayRecord) -> Request:
        config = {k: v for record in content.config_records.values() for k, v in record.items()}
        self.config_keys |= config.keys()
        sent = next(iter(content.array_records.values()), model)
        return Request(config, None if sent is model else self._checked(sent, finite=True))

    def _checked(self, record: ArrayRecord, *, finite: bool) -> Arrays:
        if not isinstance(record, ArrayRecord):
            raise BadReplyError(f"it is a {type(record).__name__}, not an ArrayRecord")
        arrays = from_record(record)
        if list(arrays) == [str(k) for k in range(len(self._shown.shapes))]:
            # ArrayRecord([...]) numbers a list of arrays.
            arrays = dict(zip(self._shown.shapes, arrays.values(), strict=True))
        return self._shown.check(arrays, finite=finite)

    def _replies(self, kind: str, senders: Sequence[Update]) -> list[Message]:
        # Flower refuses replies whose metrics differ in their keys.
        shared = [k for s in senders[:1] for k in s.metrics if all(k in o.metrics for o in senders)]
        weight_key = getattr(internals.unwrapped(self.strategy), "weighted_by_key", COUNT_KEY)
        replies = []
        for update in senders:
            weights = dict.fromkeys((COUNT_KEY, weight_key), update.weight)
            metrics = weights | {key: update.metrics[key] for key in shared}
            request = Message(RecordDict(), self._nodes[update.sender], kind)
            content = RecordDict({"metrics": MetricRecord({**metrics})})
            replies.append(Message(content, reply_to=request))
        return replies

    @contextlib.contextmanager
    def _calling(self, hook: str) -> Iterator[Any]:
        """Yield a hook, with the global generators seeded. Any failure names the strategy."""
        seed = int(stream(self._seed, f"{hook} of {self._tier}", self._step).integers(2**32))
        before = random.getstate(), np.random.get_state()  # noqa: NPY002
        random.seed(seed)
        is_secret = self._hides_noise and hook == "aggregate_train"
        np.random.seed(None if is_secret else seed)  # noqa: NPY002  # None: the system's entropy
        if torch := sys.modules.get("torch"):  # not restored: each training seeds it anew
            torch.default_generator.manual_seed(seed)
        what = f"{hook} of the strategy {name_of(self.strategy)}"
        try:
            yield getattr(self.strategy, hook)
        except BadReplyError as fault:
            raise RoundError(f"{what} gave a model that does not fit: {fault}") from None
        except Exception as error:
            raise RoundError(f"{what} failed with {error!r}") from error
        finally:
            random.setstate(before[0])
            np.random.set_state(before[1])  # noqa: NPY002
