import logging

from fedflower.client import site_log
from tests.deployment.test_runs import photos
from tests.helpers import tiny_experiment


def test_a_methods_warning_names_the_files_and_comes_once(capsys):
    data = photos("d", **{"dark": 0, "red\x1b": 220})
    experiment = tiny_experiment(dataset=data, method="supervised", clients=1, edges=1)
    site_log.begin()
    site_log.loaded(experiment, 0, data)
    row = experiment.samples_of(0)[1][3]
    for _ in range(2):
        logging.getLogger("fedflower.methods.x").warning(
            "%d label disagrees", 1, extra={"disagreements": [(3, 0, 1)]}
        )
    [line] = capsys.readouterr().err.splitlines()
    name = str(experiment.dataset.train.paths[row]).replace("\x1b", r"\x1b")
    assert line.endswith(rf"1 label disagrees: {name} is labelled dark and looks like red\x1b")
