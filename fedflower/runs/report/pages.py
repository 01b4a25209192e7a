"""Putting the panels together: the page of one run, and the page that compares several."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from fedflower.config.privacy import mechanism_of
from fedflower.config.resolution import resolve
from fedflower.config.settings import FIELDS, RECORDED, UNSET, Tag, Value, tagged
from fedflower.core import class_metrics
from fedflower.errors import InputError, plain
from fedflower.runs.contents import BASELINE, CONFIG
from fedflower.runs.deployment import ACCOMPLICES, Deployment
from fedflower.runs.figures import shown_epsilon
from fedflower.runs.preview import Preview
from fedflower.runs.report import charts, clients, progress, sites, templates
from fedflower.runs.report.settings import clients_train, in_effect, settings_of
from fedflower.runs.result import Run
from fedflower.runs.settings import saved_settings
from fedflower.runs.site_table import SiteTable

MAIN_SETTINGS = ("dataset", "model", "method", "num-labels", "clients", "edges", "rounds", "seed")
MOST_NOTES, MOST_IN_A_LABEL, MOST_CLASSES = 8, 4, 50
CLASS_COLUMNS = ("examples", "precision", "recall", "f1")
BORDERS = {"-": "solid", "--": "dashed", ":": "dotted", "-.": "double"}


def page_for(runs: Sequence[Run]) -> bytes:
    """Return the report of one run, or the comparison of several."""
    try:
        template, content = (
            ("run", _of_one(runs[0])) if len(runs) == 1 else ("runs", _of_many(runs))
        )
    except InputError:
        raise
    except (KeyError, TypeError, IndexError, AttributeError, ValueError) as error:
        folders = ", ".join(str(run.path) for run in runs)
        raise InputError(f"the records in {folders} are damaged ({error!r}).") from error
    environment = jinja2.Environment(
        loader=jinja2.DictLoader(templates.TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: plain(value) if type(value) is str else value,
    )
    environment.filters |= {
        "percent": lambda share: "-" if share is None else f"{share:.1%}",
        "number": "{:,}".format,
        "share": class_metrics.shown_share,
        "accuracy": class_metrics.shown_accuracy,
        "interval": class_metrics.interval,
        "shown_interval": class_metrics.shown_interval,
        "gain": class_metrics.shown_gain,
    }
    return environment.get_template(template).render(content).encode()


def _of_one(run: Run) -> dict[str, Any]:
    settings, preview = settings_of(run), Preview.load(run.path)
    topology = run.summary.get("topology", settings["strategy"])
    panels = clients.ClientPanels(run, preview, topology)
    shown = {str(settings["method"]): run}
    if settings["baseline"] == "yes" and (run.path / BASELINE / CONFIG).exists():
        shown["labels only"] = Run.load(run.path / BASELINE)
    resolved, effective = resolve(saved_settings(run.path)), in_effect(run)
    views = preview.views if preview and resolved.shows_images else ()
    notes = [f"Round {line['round']}: {note}" for line in run.metrics for note in line["notes"]]
    has_clients, table = clients_train(resolved), SiteTable.of(run)
    deployment = Deployment.load(run.path)
    return _curves(shown) | {
        "title": run.path.name,
        "run": _result(run),
        "settings": settings,
        "effective": effective,
        "main": _main(effective),
        "sites": table and sites.panel(table),
        "topology": topology,
        "labels": panels.labels,
        "branches": panels.branches() if has_clients else ([], 0),
        "tables": [*filter(None, [has_clients and panels.classes_held(), clients.confusion(run)])],
        "classes": _classes(run),
        "membership": progress.curves_of("membership", {"": run}),
        "accomplices": ACCOMPLICES if deployment and deployment.real_edges else None,
        "suspects": panels.named_suspects(),
        "rows": panels.rows(),
        "notes": (notes[-MOST_NOTES:], max(0, len(notes) - MOST_NOTES)),
        "views": [list(map(charts.address_of, row)) for row in views],
    }


def _of_many(runs: Sequence[Run]) -> dict[str, Any]:
    settings = [settings_of(run) for run in runs]
    effective = [in_effect(run) for run in runs]
    keys = [key for key in settings[0] if any(key in each for each in effective)]
    differing = [key for key in keys if len({each[key] for each in settings}) > 1]
    root = Path(os.path.commonpath([run.path.parent for run in runs]))
    folders = [str(run.path.relative_to(root)) for run in runs]
    shared = {key: settings[0][key] for key in keys if key not in differing}
    settings = [{key: each.get(key, "-") for key in keys} for each in effective]
    return _curves(dict(zip(folders, runs, strict=True)), settings, differing) | {
        "title": f"{len(runs)} runs compared",
        "differing": differing,
        "runs": list(zip(folders, map(_result, runs), settings, strict=True)),
        "shared": shared,
        "main": _main(shared),
    }


def _main(settings: Mapping[str, Value]) -> list[str]:
    """Return the keys shown by default: the main ones, and those that are off their default."""
    unusual = {key for key, value in settings.items() if value not in (FIELDS[key].default, UNSET)}
    shown = {*MAIN_SETTINGS, *unusual} - {"baseline", *RECORDED}
    return [key for key in settings if key in shown]


def _curves(
    runs: Mapping[str, Run], settings: Sequence[Mapping[str, Value]] = (), keys: Sequence[str] = ()
) -> dict[str, Any]:
    """Return the charts, with a legend that names the ``keys`` that tell the runs apart."""

    def labels_by(chosen: list[str]) -> list[str]:
        return [", ".join(f"{key} = {each[key]}" for key in chosen) for each in settings]

    named: list[str] = []
    for key in sorted(keys, key=lambda key: key in tagged(Tag.RESUMABLE)):  # resumable keys last
        separates_more = len(set(labels_by([*named, key]))) > len(set(labels_by(named)))
        if separates_more or len(keys) <= MOST_IN_A_LABEL:
            named.append(key)
    labels = labels_by(named)
    if len(set(labels)) < len(runs):  # the settings do not tell them apart
        labels = list(runs)
    styles = map(charts.style_of, range(len(runs)))
    return {
        "legend": [(name, c, BORDERS[d]) for name, (c, d) in zip(labels, styles, strict=True)],
        "learning": progress.learning_curves(runs),
        "risks": progress.curves_of("risks", runs),
        "inner": progress.curves_of("inner", runs),
    }


def _classes(run: Run) -> tuple[list[tuple[Any, ...]], int]:
    """Return each class's name, images, precision, recall and F1; of many, only the worst."""
    columns = [run.summary.get(f"per_class_{key}") for key in CLASS_COLUMNS]
    if not all(columns):  # the run has not completed, or the cloud has no images
        return [], 0
    rows = list(zip(run.summary["classes"], *columns, strict=True))
    if len(rows) > MOST_CLASSES:
        rows.sort(key=lambda row: 2 if row[-1] is None else row[-1])
    return rows[:MOST_CLASSES], max(0, len(rows) - MOST_CLASSES)


def _result(run: Run) -> dict[str, Any]:
    """Return a run's summary with the totals of its rounds. A damaged summary's keys are None."""
    lines, summary = run.metrics, defaultdict(lambda: None, run.summary)
    kept = next((x for x in reversed(lines) if summary["best_round"] in (None, x["round"])), {})
    spent = max(each.get("epsilon") or 0 for each in (run.summary, *lines))
    mechanism = mechanism_of(resolve(saved_settings(run.path)))
    if mechanism and mechanism.repeatable == "yes":  # an earlier release stated one even so
        spent = 0
    return summary | {
        "accuracy": run.accuracy,
        "examples": summary["examples"] or kept.get("examples"),
        "status": summary["status"] or "running",
        "rounds": lines[-1]["round"] if lines else 0,
        "seconds": round(sum(line["seconds"] for line in lines)),
        "to_edges": sum(line["bytes"]["client_to_edge"] for line in lines) / 1e6,
        "to_cloud": sum(line["bytes"]["edge_to_cloud"] for line in lines) / 1e6,
        "epsilon": shown_epsilon(spent) if spent else None,
        "backdoor": kept.get("backdoor_success"),
    }
