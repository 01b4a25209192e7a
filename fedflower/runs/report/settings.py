"""Which of a run's settings had an effect. A report shows no other."""

from collections.abc import Iterator

from fedflower.config.paths import NO_DATA
from fedflower.config.resolution import resolve
from fedflower.config.settings import Settings, Tag, Value, tagged
from fedflower.core.specs import name_of
from fedflower.runs.deployment import Deployment
from fedflower.runs.result import Run
from fedflower.runs.settings import saved_settings

ON_LABELS_ALONE = ("labels-only", "discriminant")
WITHOUT_STEPS = ("gaussian-mixture", "discriminant")
OF_STEPS = "augment optimizer lr lr-schedule warmup-rounds momentum weight-decay clip-norm"
OF_CLIENTS = (
    "edge-rounds deadline fraction-train clients-per-round fraction-evaluate edge-rule cloud-rule "
    "cloud-momentum client-compression edge-compression too-few edge-quorum cloud-quorum engine "
    "schedule client-speeds"
)


def settings_of(run: Run) -> dict[str, Value]:
    """Return a run's settings. A deployment's ``engine`` says that it is one."""
    values = resolve(saved_settings(run.path)).as_config()
    return values | {"engine": "deployed"} if Deployment.load(run.path) else values


def in_effect(run: Run) -> dict[str, Value]:
    """Return those that had an effect."""
    settings, deployment = resolve(saved_settings(run.path)), Deployment.load(run.path)
    idle = set(" ".join(_without_effect(settings, deployment, run)).split())
    idle -= {"engine"} if deployment else set()
    return {key: value for key, value in settings_of(run).items() if key not in idle}


def clients_train(settings: Settings) -> bool:
    """Tell whether clients had anything to do."""
    return name_of(settings.method) not in ON_LABELS_ALONE or settings.labels_at != "server"


def _without_effect(settings: Settings, deployment: Deployment | None, run: Run) -> Iterator[str]:
    """Yield keys, several to a text."""
    takes_steps = name_of(settings.method) not in WITHOUT_STEPS
    clients_step = takes_steps and clients_train(settings)
    has_labels = settings.labels_at != "clients" and name_of(settings.method) != "supervised"
    in_rounds = has_labels and (settings.server_steps or settings.server_epochs)
    server_steps = in_rounds or (has_labels and takes_steps and settings.pretrain_steps)
    own_shares = run.summary.get("client_folders") or (deployment and settings.has_user_data)
    topology = run.summary.get("topology", "hierarchical")
    rules: list[tuple[object, str]] = [
        (deployment, " ".join(tagged(Tag.SIMULATION)) + " step-delay edge-delay cloud-delay"),
        (not deployment, "min-clients max-clients"),
        (not clients_train(settings), OF_CLIENTS),
        (not clients_step, "local-steps local-epochs"),
        (not (clients_step or server_steps), f"{OF_STEPS} batch-size precision"),
        (not server_steps, "server-steps server-epochs server-batch-size server-views"),
        (not (has_labels and takes_steps), "pretrain-steps"),
        (name_of(settings.optimizer) == "adamw", "momentum"),
        (settings.trainable == "all", "send-frozen whole-model"),
        (own_shares, "partition label-partition"),
        (settings.labels_at == "server", "label-partition"),
        (name_of(settings.method) == "supervised", "num-labels labels-at label-partition"),
        (deployment and (deployment.real_edges or settings.has_user_data), "edge-assignment"),
        (topology == "flat", "edges edge-assignment edge-rule cloud-rule cloud-momentum"),
        (settings.has_user_data, "data-dir"),
        (not (settings.has_user_data or deployment), "layout resize damaged fraction-test"),
        (settings.dataset == NO_DATA, "layout num-labels"),
        (settings.dataset != NO_DATA, "colour"),
        (settings.attack == "none", "fraction-attackers attacker-placement hostile-edges"),
        (settings.diagnostics == "none", "diagnose-every"),
        (settings.engine == "in-process", "workers ray-address"),
        (settings.engine == "in-process" and not deployment, "deadline"),
    ]
    return (keys for applies, keys in rules if applies)
