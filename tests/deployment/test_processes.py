"""The commands as real processes, on loopback."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.numpy

import fedflower
from fedflower import Run
from fedflower.cli.main import main
from tests.helpers import commands_in, flags, model_bytes, shell, start, wait_for
from tests.ports import free_port

# It adds 1 to every weight. The test holds client 0 in mid-round for as long as it likes.
APP = """
import pathlib, time
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
app = ClientApp()
@app.train()
def train(message, context):
    k, number = context.node_config["partition-id"], message.content["config"]["server-round"]
    pathlib.Path(f"busy-{k}-{number}").touch()
    while pathlib.Path(f"hold-{k}-{number}").exists():
        time.sleep(0.01)
    arrays = {name: Array(a.numpy() + 1) for name, a in message.content["arrays"].items()}
    content = {"arrays": ArrayRecord(arrays), "metrics": MetricRecord({"num-examples": 1})}
    return Message(RecordDict(content), reply_to=message)
"""


@pytest.mark.slow
def test_the_manuals_three_tiers_with_tls_give_the_simulations_model():
    script = commands_in("docs/deployment.md")[0]
    for port in set(re.findall(r"91\d\d", script)):
        script = script.replace(port, str(free_port()))
    script = script.replace("&\n", "& started+=($!)\n")
    shell(script.replace("\nwait", '\nfor each in "${started[@]}"; do wait "$each"; done'))
    simulated = fedflower.run(clients=4, edges=2, rounds=2, engine="in-process", quiet=True)
    assert model_bytes("runs/real") == model_bytes(simulated.path)


class Nodes:
    def __init__(self, **commands):
        self.commands, self.running = commands, {}
        for name in commands:
            self.start(name)

    def start(self, name):
        self.running[name] = start(*shlex.split(self.commands[name]), "--insecure")

    def kill(self, name):
        self.running[name].kill()
        self.running[name].communicate()

    def hears(self, name, words):
        while words not in (line := self.running[name].stdout.readline()):
            assert line, self.running[name].communicate()

    def reach(self, client, number):
        wait_for(Path(f"busy-{client}-{number}").exists, self.running["cloud"])


@pytest.fixture
def nodes():
    Path("light.py").write_text(APP)
    for held in ("0-1", "2-1", "0-2", "2-2", "0-3"):
        Path(f"hold-{held}").touch()
    top, *ports = (free_port() for _ in range(3))
    settings = flags(clients=3, edge_rounds=1, rounds=4, model="logistic", method="supervised")
    made = Nodes(
        cloud=f"cloud --listen {top} --out a --keep-checkpoints 0 {' '.join(settings)}",
        **{
            f"edge{k}": f"edge --parent {top} --listen {ports[k]} --edge-id {k} --min-group 1"
            for k in (0, 1)
        },
        **{
            f"client{k}": f"client --parent {ports[k // 2]} --client-id {k} --app light:app"
            for k in range(3)
        },
    )
    yield made
    for process in made.running.values():
        process.kill()


@pytest.mark.slow
def test_a_client_an_edge_and_the_cloud_are_killed_in_mid_round_and_come_back(nodes):
    nodes.reach(0, 1)
    nodes.kill("client0")
    nodes.hears("edge0", "dropped client-0")
    nodes.start("client0")
    nodes.hears("edge0", "client-0 joined")
    Path("hold-2-1").unlink()

    nodes.reach(2, 2)
    nodes.kill("edge1")
    nodes.hears("cloud", "edge-1 left")
    Path("hold-2-2").unlink()
    nodes.start("edge1")
    nodes.hears("cloud", "edge-1 joined")
    nodes.hears("edge1", "client-2 joined")
    Path("hold-0-2").unlink()

    nodes.reach(0, 3)
    nodes.kill("cloud")
    Path("hold-0-3").unlink()
    nodes.start("cloud")
    codes = {name: process.wait(120) for name, process in nodes.running.items()}
    assert codes == dict.fromkeys(nodes.running, 0)

    lines = Run.load("a").metrics
    dropped = [[drop["party"] for drop in line["dropped"]] for line in lines]
    assert dropped == [["client-0"], ["edge-1"], [], []]
    assert [len(line["participants"]) for line in lines] == [4, 3, 5, 5]
    files = sorted(Path("a/checkpoints").iterdir())
    first, *_, last = (safetensors.numpy.load_file(f)["model/output.bias"] for f in files)
    assert last == pytest.approx(first + 4)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("cloud --listen 1", "either --certs DIR"),
        ("edge --parent 1 --listen 2 --insecure", "--edge-id"),
        ("client --parent 1 --client-id 0 --insecure --data absent", "no such folder"),
        ("client --parent 1 --client-id 0 --insecure --app os:path", "not a Flower ClientApp"),
        ("cloud --listen 1 --insecure --dataset none", "must list 2 to 10,000"),
    ],
)
def test_a_node_that_cannot_work_says_why_before_it_dials(command, words, capsys):
    with pytest.raises(SystemExit) as stop:
        main(command.split())
    assert stop.value.code == 2
    assert words in capsys.readouterr().err


def test_an_edge_needs_no_torch():
    code = "import sys, fedflower.deployment.edge; assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
