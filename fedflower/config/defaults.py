"""Every default that depends on other settings, on the model to start from, or on the data.

Each function returns values for ``Settings.with_defaults``, so none overrides what the user gave.
"""

from fedflower.config.settings import FIELDS, USUAL_ATTACKERS, Layer
from fedflower.core.specs import name_of

FOR_ONE_TIER = {"edges": 1, "edge-rounds": 1}  # a Flower strategy knows no edges


def for_settings(given: Layer) -> dict[str, object]:
    """Return the defaults that follow from the given settings alone."""
    values = for_groups(given) if name_of(str(given.get("strategy"))) == "grouped" else {}
    if name_of(str(given.get("model"))) == "timm":
        values["resize"] = "crop"
    if given.get("attack", "none") != "none" and str(given.get("hostile-edges", 0)) == "0":
        values["fraction-attackers"] = USUAL_ATTACKERS
    return values


def for_groups(given: Layer) -> dict[str, object]:
    """Return the defaults that SSFL defines for its groups: the server trains as a client does."""
    values: dict[str, object] = {"edge-rounds": 1, "edge-rule": "mean", "cloud-rule": "mean"}
    if "local-epochs" in given:
        return values | {"server-epochs": given["local-epochs"]}
    return values | {"server-steps": given.get("local-steps", FIELDS["local-steps"].default)}
