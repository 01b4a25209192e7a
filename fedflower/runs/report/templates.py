"""The pages' Jinja templates. They are Python strings because a Flower app cannot carry HTML."""

FRAME = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<link rel="icon" href="data:,">
<title>{{ title }} - fedflower</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff;
  max-width: 1120px; margin: 0 auto; padding: 20px; overflow-wrap: anywhere }
h1 { font-size: 22px; margin: 0 0 14px }
h2 { font-size: 17px; margin: 30px 0 10px; padding-top: 12px; border-top: 1px solid #dde3ea }
small, .quiet, summary { color: #586574 }
.row { display: flex; flex-wrap: wrap; gap: 10px }
.figure { background: #f1f5f9; border-radius: 8px; padding: 10px 12px; font-size: 13px }
.figure b { display: block; font-size: 23px }
.pair { background: #f1f5f9; border-radius: 5px; padding: 2px 8px; font-size: 13px }
.problem { background: #fdeee4; border-radius: 8px; padding: 10px 16px }
.charts { display: grid; gap: 10px;
  grid-template-columns: repeat(auto-fill, minmax(min(var(--least, 320px), 100%), 1fr)) }
.charts img { width: 100% }
figure { margin: 0 }
details { margin-top: 8px }
figcaption { font-weight: 600 }
.line { display: inline-block; width: 26px; margin-right: 6px; vertical-align: middle }
.scroll { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: break-word }
th, td { text-align: left; padding: 3px 12px 3px 6px; border-bottom: 1px solid #e9edf2 }
.bar { display: inline-block; width: 120px; height: 9px; background: #e9edf2; margin-right: 8px }
.bar i { display: block; height: 100%; background: #0072b2 }
.sites td:not(:last-child), .sites th { white-space: nowrap }
.mix { display: flex; width: 320px; height: 12px; margin-top: 4px }
.key { display: inline-block; width: 10px; height: 10px; margin-right: 4px }
tr.suspect { background: #fdeee4; font-weight: 600 }
tr.suspect .bar i { background: #d55e00 }
.cloud { width: fit-content; margin: 0 auto; padding: 8px 20px; border-radius: 8px;
  background: #0072b2; color: #fff; text-align: center }
.stem { width: 0; height: 14px; margin: 0 auto; border-left: 2px solid #9fb2c4 }
.edges { display: grid; grid-template-columns: repeat(auto-fit, minmax(170px, 1fr)) }
.edges > div { border-top: 2px solid #9fb2c4; padding: 0 6px 12px; text-align: center }
.edge { display: inline-block; background: #dcecf7; border-radius: 8px; padding: 5px 14px }
.clients { display: flex; flex-wrap: wrap; justify-content: center; gap: 3px; font-size: 11px }
.clients span { background: #e9edf2; border-radius: 9px; padding: 1px 7px }
.edge.suspect, .clients .suspect { background: #b84e00; color: #fff }
.clients .away { text-decoration: line-through; color: #586574 }
.views img { display: block; width: 64px; image-rendering: pixelated }
.views td, .views th { border: 0; padding: 2px 4px }
</style>
</head>
<body>
<h1>{{ title }}</h1>
{% macro pairs(values, keys) %}<div class="row" style="gap: 5px; margin-top: 10px">
{% for key in keys if values[key] != "" %}
<span class="pair">{{ key }} = <b>{{ values[key] }}</b></span>{% endfor %}</div>{% endmacro %}
{% macro line(entry) %}<span class="line"
  style="border-top: 3px {{ entry[2] }} {{ entry[1] }}"></span>{% endmacro %}
{% macro charts(heading, pictures, keyed=true) %}{% if pictures %}<h2>{{ heading }}</h2>
{% if keyed and legend | length > 1 %}<div class="row">
{% for entry in legend %}<span>{{ line(entry) }}{{ entry[0] }}</span>{% endfor %}</div>{% endif %}
<div class="charts">
{% for each in pictures %}<img src="{{ each.address }}" alt="{{ each.caption }}">{% endfor %}
</div>{% endif %}{% endmacro %}
{% block content scoped %}{% endblock %}
</body>
</html>
"""

RUN = """{% extends "frame" %}{% block content %}
<div class="row">
{% macro figure(value, examples, ends=none) %}<div class="figure">
<b>{{ value | share(examples) }}</b>{{ caller() }}<br>
<small>{{ (ends or value | interval(examples)) | shown_interval(examples) }}</small>
</div>{% endmacro %}
{% if run.accuracy is not none %}{% call figure(run.accuracy, run.examples) -%}
{{ run.split or "" }} accuracy{% if run.best_round %}, round {{ run.best_round }}{% endif %}
{%- endcall %}{% else %}<div class="figure"><b>unknown</b>accuracy at the cloud</div>{% endif %}
{% if run.test %}{% call figure(run.test.accuracy, run.test.get("examples")) %}test accuracy
{% endcall %}{% endif %}{% if run.macro_f1 is not none %}
<div class="figure"><b>{{ run.macro_f1 | share(run.examples) }}</b>macro F1</div>
{% call figure(run.balanced_accuracy, run.examples, run.balanced_accuracy_interval) -%}
balanced accuracy{% endcall %}{% endif %}
{% if run.baseline_accuracy is not none and run.accuracy is not none %}
{% call figure(run.baseline_accuracy, run.examples) %}with the
{{ "cloud's" if settings.engine == "deployed" else "" }} labels alone, by {{ run.baseline_method }}
{% endcall %}
<div class="figure"><b>{{ run.accuracy | gain(run.baseline_accuracy) }}</b>with the clients'
{{ "images and labels" if settings.engine == "deployed" else "unlabelled images" }}
{%- if settings.attack != "none" %},<br>attackers included{% endif %}
<br><small>by {{ settings.method }}</small></div>{% endif %}
{% if run.epsilon %}<div class="figure"><b>{{ run.epsilon }}</b>epsilon, at delta {{ run.delta }}
{%- if "repeatable=yes" in settings.privacy %}<br>void: the noise was seeded{% endif %}</div>
{% endif %}{% if run.backdoor is not none %}
<div class="figure"><b>{{ run.backdoor | percent }}</b>backdoor success</div>{% endif %}
<div class="figure"><b>{{ run.rounds }} of {{ settings.rounds }}</b>rounds, {{ run.status }}</div>
<div class="figure"><b>{{ run.seconds | number }} s</b>in rounds, on {{ run.device or "?" }}</div>
{% if run.to_edges %}<div class="figure"><b>{{ "%.1f" | format(run.to_edges) }} MB</b>from clients
{%- if run.to_cloud %}, {{ "%.1f" | format(run.to_cloud) }} from edges{% endif %}</div>{% endif %}
</div>
{% if run.error %}<p class="problem">{{ run.error }}</p>{% endif %}
{{ pairs(effective, main) }}
<details><summary>All settings that had an effect, and versions</summary>
{{ pairs(effective, effective) }}{{ pairs(run.versions, run.versions or ()) }}</details>

{% if suspects[0] %}<h2>Suspects</h2><div class="problem" id="suspects">
{% for name, why, is_attacker in suspects[0] %}<div><b>{{ name }}</b>
{%- if is_attacker %}, a simulated attacker{% endif %}: {{ why }}</div>{% endfor %}
{% if suspects[1] %}<div>And {{ suspects[1] | number }} more, in summary.json.</div>{% endif %}
</div><p class="quiet">Unusual but honest data can make a suspect too.</p>{% endif %}

{% if sites %}<h2>Sites</h2>
{% if sites.cells %}<div class="scroll"><table class="sites">
<tr>{% for title in sites.cells[0] %}<th>{{ title | capitalize }}{% endfor %}</tr>
{% for row in sites.cells[1:] %}<tr>{% for cell in row %}<td>
{%- if loop.last and row[0] in sites.bars %}<div class="mix">
{% for name, colour, share in sites.bars[row[0]] %}<i title="{{ name }} {{ share | percent }}"
style="background: {{ colour }}; width: {{ share | percent }}"></i>{% endfor %}</div>
<small>{{ cell }}</small>{% else %}{{ cell }}{% endif %}{% endfor %}</tr>{% endfor %}</table></div>
<div class="row" style="margin-top: 8px">{% for name, colour in sites.legend %}
<small><i class="key" style="background: {{ colour }}"></i>{{ name }}</small>{% endfor %}</div>
{% endif %}{% if sites.is_cut %}<p class="quiet">fedflower status --json lists the other sites.</p>
{% endif %}{% for note in sites.notes %}<p class="quiet">{{ note }}</p>{% endfor %}
{% if sites.remarks %}<div class="problem">{% for row in sites.remarks %}
<div><b>{{ row.name }}</b> {{ row.remark }}</div>{% endfor %}</div>{% endif %}{% endif %}

{% if branches[0] %}<h2>Topology</h2>
<div class="cloud"><b>cloud</b><br>{{ labels | number }} labelled images,
{{ settings["strategy" if topology == "flat" else "cloud-rule"] }}</div><div class="stem"></div>
<div class="edges">{% for branch in branches[0] %}<div><div class="stem"></div>
<div class="edge{{ ' suspect' if branch.suspect else '' }}"><b>{{ branch.name }}</b>
{%- if topology == "grouped" %}, split into {{ settings.edges }} groups{% endif %}<br>
{{ branch.size | number }} client{{ "s" if branch.size != 1 else "" }}
{%- if branch.images %}, {{ branch.images | number }} images{% endif %}
{% if topology != "flat" %}<br>
{{ "clipped mean with noise" if "gaussian" in settings.privacy else settings["edge-rule"] }}
{%- endif %}</div><div class="stem"></div>
<div class="clients">{% for client in branch.clients %}<span
class="{{ 'suspect' if client.suspect else 'away' if client.away else '' }}"
title="{{ client.name }}{% if client.size %}: {{ client.size | number }} images{% endif %}
{{- ', away' if client.away else '' }}">{{ client.number }}</span>{% endfor %}
{% if branch.size > branch.clients | length %}
<small>and {{ (branch.size - branch.clients | length) | number }} more</small>{% endif %}
</div></div>{% endfor %}</div>
{% if branches[1] %}<p class="quiet">And {{ branches[1] | number }} more edges.</p>{% endif %}
{% endif %}

{{ charts("Membership", membership, keyed=false) }}

{{ charts("Accuracy and loss", learning) }}
{{ charts("Privacy and backdoor", risks, keyed=false) }}

{% if tables %}<h2>Classes</h2><div class="charts" style="--least: 440px">
{% for each in tables %}<figure><figcaption>{{ each.caption }}</figcaption>
<img src="{{ each.address }}" alt="{{ each.caption }}"></figure>{% endfor %}</div>{% endif %}
{% if classes[0] %}<div class="scroll"><table>
<tr><th>Class<th>Images<th>Precision<th>Recall<th>F1</tr>
{% for row in classes[0] %}<tr><td>{{ row[0] }}<td>{{ row[1] | number }}
<td>{{ row[2] | percent }}<td>{{ row[3] | accuracy(row[1]) if row[1] else "-" }}
<td>{{ row[4] | percent }}</tr>{% endfor %}</table></div>
{% if classes[1] %}<p class="quiet">And {{ classes[1] | number }} classes with a higher F1, in
summary.json.</p>{% endif %}{% endif %}

{{ charts("What the clients learn from", inner, keyed=false) }}

{% if rows[0] %}<h2>Dropped and trimmed</h2>
{% if run.tolerated %}<p class="quiet">These rules are sure to tolerate {{ run.tolerated }} bad
client(s).{% if accomplices %} {{ accomplices }}{% endif %}</p>{% endif %}
<div class="scroll"><table>
<tr><th>Client or edge<th>Share of updates trimmed<th>Times dropped<th>Mostly because<th></tr>
{% for row in rows[0] %}<tr class="{{ 'suspect' if row.suspect else '' }}"><td>{{ row.name }}
<td>{% if row.trimmed is not none %}<span class="bar"><i
style="width: {{ [row.trimmed, 1] | min | percent }}"></i></span>{{ row.trimmed | percent }}
{% endif %}<td>{{ row.dropped or "" }}<td>{{ row.reason }}
<td>{{ [row.suspect and "suspect", row.attacker and "simulated attacker"] | select | join(", ") }}
</tr>{% endfor %}</table></div>
{% if rows[1] %}<p class="quiet">And {{ rows[1] | number }} more, in metrics.jsonl.</p>{% endif %}
{% endif %}

{% if notes[0] %}<h2>Warnings</h2><ul>
{% if notes[1] %}<li class="quiet">{{ notes[1] | number }} earlier ones are in metrics.jsonl.
{% endif %}{% for note in notes[0] %}<li>{{ note }}{% endfor %}</ul>{% endif %}

{% if views %}<h2>Views</h2><div class="scroll"><table class="views">
{% for row in views %}{% set kind = ("image", "weak", "strong")[loop.index0] %}<tr><th>{{ kind }}
{% for address in row %}<td><img src="{{ address }}" alt="{{ kind }}">{% endfor %}</tr>
{% endfor %}</table></div>{% endif %}
{% endblock %}"""

RUNS = """{% extends "frame" %}{% block content %}
<div class="scroll"><table>
<tr><th><th>Run<th>Accuracy<th>Macro F1<th>Balanced accuracy
{% for key in differing %}<th>{{ key }}{% endfor %}
<th>Rounds<th>Seconds<th>MB from clients<th>MB from edges</tr>
{% for folder, run, settings in runs %}<tr><td>{{ line(legend[loop.index0]) }}<td>{{ folder }}
<td><b>{{ run.accuracy | accuracy(run.examples) }}</b> <small>{{ run.split or "" }}</small>
<td>{{ run.macro_f1 | share(run.examples) }}
<td>{{ run.balanced_accuracy | accuracy(run.examples, run.balanced_accuracy_interval) }}
{% for key in differing %}<td>{{ settings[key] }}{% endfor %}
<td>{{ run.rounds }}{% if run.status != "completed" %}, {{ run.status }}{% endif %}
<td>{{ run.seconds | number }}<td>{{ "%.1f" | format(run.to_edges) }}
<td>{{ "%.1f" | format(run.to_cloud) }}</tr>{% endfor %}
</table></div>
{{ pairs(shared, main) }}
<details><summary>All settings that they share</summary>{{ pairs(shared, shared) }}</details>
{{ charts("Accuracy and loss", learning) }}
{{ charts("Privacy and backdoor", risks) }}
{{ charts("What the clients learn from", inner) }}
{% endblock %}"""

TEMPLATES = {"frame": FRAME, "run": RUN, "runs": RUNS}
