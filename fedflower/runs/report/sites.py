"""The panel about a deployment's sites."""

from typing import Any

import numpy as np

from fedflower.runs.report.charts import COLOURS
from fedflower.runs.site_table import SiteTable

MOST_SITES = 100
# Okabe and Ito's without black and grey, and four of Tol's.
CLASS_COLOURS = (*COLOURS[:6], "#f0e442", "#332288", "#882255", "#999933")
OTHERS = "#c5ced8"


def panel(table: SiteTable) -> dict[str, Any]:
    """Return the rows, with a bar of each site's predicted classes. The rarest share a colour."""
    counts = {row.name: np.array(row.figures.predicted) for row in table.rows if row.figures}
    total = sum(counts.values(), np.zeros(len(table.classes), int))
    commonest = sorted(k for k in np.argsort(-total)[: len(CLASS_COLOURS)] if total[k])
    legend = [(table.classes[k], c) for k, c in zip(commonest, CLASS_COLOURS, strict=False)]
    if total.sum() > total[commonest].sum():
        legend.append(("other classes", OTHERS))
    bars = {}
    for name, own in counts.items():
        shares = np.append(own[commonest], own.sum() - own[commonest].sum()) / max(own.sum(), 1)
        bars[name] = [(*key, share) for key, share in zip(legend, shares, strict=False) if share]
    remarks = [row for row in table.rows if row.remark]
    return {
        "cells": table.cells(MOST_SITES),
        "bars": bars,
        "legend": legend,
        "remarks": remarks[:MOST_SITES],
        "is_cut": len(table.rows) > MOST_SITES,
        "notes": table.notes(),
    }
