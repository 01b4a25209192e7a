"""The baseline: the run's learner on all of its labels, without the unlabelled images."""

from pathlib import Path

from fedflower.config.settings import Settings
from fedflower.core.import_paths import is_plugin
from fedflower.core.specs import steps_of
from fedflower.errors import setting_error
from fedflower.experiment.components import Experiment
from fedflower.runs.contents import CONFIG
from fedflower.runs.settings import run_settings


def with_baseline(experiment: Experiment, *, deployed: bool) -> Settings:
    """Return the settings with ``baseline`` as yes or no. A yes that cannot be met is refused."""
    settings, obstacle = experiment.settings, _obstacle(experiment, deployed)
    if settings.baseline == "yes" and obstacle:
        raise setting_error("baseline", "yes", obstacle)
    if settings.baseline != "auto":
        return settings
    is_wanted = not obstacle and _is_informative(experiment, deployed)
    return settings.changed({"baseline": "yes" if is_wanted else "no"})


def _is_informative(experiment: Experiment, deployed: bool) -> bool:
    """Tell whether a baseline that nobody asked for is fair and harmless."""
    settings, partition = experiment.settings, experiment.partition
    if is_plugin(settings.method):  # its loss cannot be run without the unlabelled images
        return False
    aggregation = steps_of("+".join([settings.strategy, settings.edge_rule, settings.cloud_rule]))
    if len(partition.labelled) and any(map(is_plugin, aggregation)):
        return False  # a plug-in may have a privacy budget, which a second run would spend again
    return deployed or sum(map(len, partition.clients)) > len(partition.labelled)


def baseline_settings(experiment: Experiment, folder: Path, *, deployed: bool) -> Settings:
    """Return the settings of the baseline's own run. One that has begun keeps its method."""
    method = experiment.method.baseline
    if (folder / CONFIG).exists():
        method = run_settings(folder, {}).method
    changes = {"method": method, "out": folder, "engine": "in-process", "ray-address": None}
    changes |= {"baseline": "no", "report": "no", "diagnostics": "none", "callbacks": "none"}
    changes["suggest"] = 0
    if experiment.settings.has_image_privacy:  # no client takes part
        changes["privacy"] = "none"
    if deployed:  # the clients' labels are out of reach
        changes["labels-at"] = "server"
    return experiment.settings.changed(changes)


def _obstacle(experiment: Experiment, deployed: bool) -> str | None:
    settings, partition = experiment.settings, experiment.partition
    if not experiment.method.uses_unlabelled:
        return f"{settings.method} uses no unlabelled images."
    if deployed and (len(partition.labelled) or not len(partition.server)):
        return "the cloud would need the clients' labels for it."
    if settings.is_private and len(partition.labelled):
        return "with privacy, a second run on the clients' labels would spend a second budget."
    if not len(experiment.evaluation_split):
        return "there is no test or validation image to compare on."
    return None
