"""What a method or a model would send past the noise, of ``privacy`` or of a Flower wrapper."""

from fedflower.config.privacy import require_private
from fedflower.config.settings import Settings
from fedflower.errors import setting_error
from fedflower.learning.models import norms
from fedflower.learning.models.trainable import frozen_names
from fedflower.server.trainer import ServerTrainer
from fedflower.strategies import base, tier


def require_covered(
    settings: Settings, trainer: ServerTrainer, statistics: tier.Statistics | None
) -> None:
    """Refuse a run with ``privacy`` that needs more from clients than their noisy mean."""
    require_private(settings)  # again, now that the data has decided some defaults
    if settings.has_image_privacy:
        if not trainer.has_labels or trainer.classes_only_at_clients.any():
            advice = (
                "the server needs a few labels of its own for each class. A client's labels would "
                "drown in the noise, and are not used."
            )
            raise setting_error("privacy", settings.privacy, advice)
        return
    if statistics and statistics.norm is None:
        remedy = "Use another method, such as alternate or label-shift,align=0."
        if statistics.reduce == "checked":
            remedy = "gaussian-mixture offers privacy = 'image,epsilon=E,delta=D'."
        advice = (
            "with privacy for whole clients, no noise could hide its statistics, since it declares "
            f"no statistics_norm. {remedy}"
        )
        raise setting_error("method", settings.method, advice)
    if _normalisation_statistics(trainer) and not norms.static_layers(trainer.learner.model):
        remedy = norms.without_batch_norm(settings.model)
        advice = f"with privacy, BatchNorm's statistics cannot leave the clients; {remedy}."
        raise setting_error("model", settings.model, advice)
    if settings.send_frozen == "yes" and frozen_names(trainer.learner.model):
        advice = (
            "with privacy, frozen tensors that are sent would get noise. Use no; in a deployment, "
            "init must then have the frozen part that clients build themselves."
        )
        raise setting_error("send-frozen", "yes", advice)


def wrapper_warnings(trainer: ServerTrainer) -> list[str]:
    """Return what a run with one of Flower's privacy wrappers must be told."""
    warnings = []
    if trainer.buffers:
        warnings.append(
            f"the privacy wrapper neither clips the model's buffers, such as "
            f"{min(trainer.buffers)!r}, nor adds noise to them; "
            f"{norms.without_batch_norm(trainer.model_spec)}"
        )
    return warnings


def _normalisation_statistics(trainer: ServerTrainer) -> list[str]:
    return [name for name in trainer.buffers if base.USUAL_BUFFERS.search(name)]
