"""The baseline: the run's learner on all of its labels, without the unlabelled images."""

from fedflower.config.settings import Settings
from fedflower.core.import_paths import is_plugin
from fedflower.errors import setting_error
from fedflower.experiment.components import Experiment


def with_baseline(experiment: Experiment, *, deployed: bool) -> Settings:
    """Return the settings with ``baseline`` as yes or no. A yes that cannot be met is refused."""
    settings, obstacle = experiment.settings, _obstacle(experiment, deployed)
    if settings.baseline == "yes" and obstacle:
        raise setting_error("baseline", "yes", obstacle)
    if settings.baseline != "auto":
        return settings
    # A plug-in's loss cannot be run without its unlabelled images, so its learner would differ.
    is_wanted = not obstacle and not is_plugin(settings.method)
    return settings.changed({"baseline": "yes" if is_wanted else "no"})


def _obstacle(experiment: Experiment, deployed: bool) -> str | None:
    settings, partition = experiment.settings, experiment.partition
    if not experiment.method.uses_unlabelled:
        return f"{settings.method} uses no unlabelled images."
    if deployed and (len(partition.labelled) or not len(partition.server)):
        return "the cloud would need the clients' labels for it."
    if settings.is_private and len(partition.labelled):
        return "with privacy, a second run on the clients' labels would spend a second budget."
    return None
