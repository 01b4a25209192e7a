"""Each setting that a deployed node reads is one that reaches it."""

import sys
from pathlib import Path

import pytest
from flwr.app import ConfigRecord, Message, RecordDict

from fedflower import client_app, launch
from fedflower.callbacks.terminal import Terminal
from fedflower.client import deployed
from fedflower.config.resolution import resolve
from fedflower.config.settings import FIELDS, Settings, Tag, tagged
from fedflower.deployment.client_host import ClientHost
from fedflower.engines.grpc.identity import Identity
from fedflower.engines.in_process import InProcessGrid
from strategies.messaging import to_record
from tests.deployment.test_runs import photos
from tests.deployment.threads import LIGHT

# These check settings that the cloud has checked already. No result depends on what they read.
CHECKS = {"require_consistent", "_require_labels", "require_few_epochs"}
CHECKS |= {"require_schedulable", "_require_labels_of_added_classes"}


@pytest.fixture
def read(monkeypatch):
    """The keys of the settings that have been read."""
    keys = set()

    def noting(settings, name):
        if (key := name.replace("_", "-")) in FIELDS and sys._getframe(
            1
        ).f_code.co_name not in CHECKS:
            keys.add(key)
        return object.__getattribute__(settings, name)

    monkeypatch.setattr(Settings, "__getattribute__", noting)
    return keys


@pytest.mark.parametrize("own_files", [False, True])
def test_a_deployed_client_reads_no_setting_that_stays_at_the_cloud(own_files, read):
    cloud = launch.cloud(resolve(LIGHT | {"fraction_evaluate": 1}), None, Terminal(quiet=True))
    InProcessGrid(client_app.app, 0)  # so that this process may build messages
    config = {"data": photos(Path("own"), **{"0": 0, "unlabelled": 99})} if own_files else {}
    host = ClientHost(Identity("client", 0), client_app.app, config)
    content = {
        "arrays": to_record(cloud.server.trainer.weights()),
        **cloud.spec.records(),
    }
    content["config"] = ConfigRecord({"gradient-in-edge-round": 1})
    deployed._loaders.clear()
    read.clear()
    for kind in ("query", "train", "evaluate"):
        assert host.answer(Message(RecordDict(content), 2, kind)).has_content()
    used = set(tagged(Tag.CLIENT if own_files else Tag.CLIENT | Tag.PARTITION))
    received = used & cloud.spec.training.settings.keys()
    assert {"lr", "local-steps", "seed"} <= read
    # A simulation's settings are refused in a deployment, so their defaults are the cloud's too.
    # Nor does a client need init: the messages bring its weights, and the spec its preprocessing.
    assert read - received - set(tagged(Tag.NODE | Tag.SIMULATION)) == {"init"}


def test_no_path_of_the_clouds_is_sent():
    settings = resolve(LIGHT | {"data_dir": "data", "out": "run", "callbacks": "tensorboard"})
    sent = launch.cloud(settings, None, Terminal(quiet=True)).spec.model_dump_json()
    assert str(Path.cwd()) not in sent
