"""The report's HTML: one file, with no script and nothing to fetch."""

import jinja2

PAGE = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string("""\
{% macro label(run) %}<span class="swatch" style="background: {{ run.colour }}"></span>{{ run.name }}{% endmacro %}
{% macro table(id, rows) %}
<div class="scroll"><table id="{{ id }}">
  {% if runs | length > 1 %}
  <tr><td></td>{% for run in runs %}<th scope="col">{{ label(run) }}</th>{% endfor %}</tr>
  {% endif %}
  {% for name, values in rows.items() %}
  <tr><th scope="row">{{ name }}</th>{% for value in values %}<td>{{ value }}</td>{% endfor %}</tr>
  {% endfor %}
</table></div>
{% endmacro %}
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{{ title }} - lightning-lora</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c1c1c; background: #fff; }
body { max-width: 1120px; margin: 0 auto; padding: 8px 20px 40px; }
h1 { font-size: 24px; overflow-wrap: anywhere; }
h2 { font-size: 18px; margin: 28px 0 8px; border-bottom: 1px solid #ddd; }
h3, figcaption, summary { font-size: 14px; font-weight: 600; margin: 10px 0 4px; }
summary { cursor: pointer; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { text-align: left; vertical-align: top; padding: 2px 24px 2px 0; }
td { overflow-wrap: anywhere; min-width: 4em; }
th[scope=row] { font-weight: 400; color: #555; }
figure { margin: 0; }
svg { width: 100%; height: auto; }
pre { font: 13px/1.4 ui-monospace, monospace; white-space: pre-wrap; overflow-wrap: anywhere; }
pre { background: #f5f5f5; padding: 8px; margin: 0; max-height: 14em; overflow-y: auto; }
article { margin-bottom: 24px; }
.scroll { overflow-x: auto; }
.grid { display: grid; gap: 4px 16px; grid-template-columns: repeat(auto-fit, minmax(min(300px, 100%), 1fr)); }
.swatch { display: inline-block; width: .7em; height: .7em; margin-right: .4em; border-radius: 2px; }
.note { color: #555; font-weight: 400; }
@media (min-width: 700px) { #chart-loss { grid-column: span 2; } }
</style>
</head>
<body>
<h1>{{ title }}</h1>
{{ table("results", results) }}

<h2>Training</h2>
<div class="grid" id="charts">
{% for chart in charts %}
  <figure id="chart-{{ chart.name }}"><figcaption>{{ chart.title }}</figcaption>{{ chart.svg | safe }}</figure>
{% else %}
  <p class="note">No step has been logged yet.</p>
{% endfor %}
</div>

<h2 id="answers">Answers</h2>
{% for entry in prompts %}
<article>
  <h3>Prompt</h3><pre>
{{ entry.prompt }}</pre>
  <div class="grid">
  {% for run, sample in entry.answers %}
    <div><h3>{% if runs | length > 1 %}{{ label(run) }}: {% endif %}
      {{ "Step {:,}".format(sample.step) if sample.step else "Before training" }}
      {% if not sample.finished %}<span class="note">(truncated)</span>{% endif %}</h3>
      <pre>
{{ sample.answer }}</pre></div>
  {% endfor %}
  {% if entry.reference %}<div><h3>Reference answer</h3><pre>
{{ entry.reference }}</pre></div>{% endif %}
  </div>
</article>
{% else %}
<p class="note">No sample answers were generated. They need validation data, or --samples.prompts.</p>
{% endfor %}

{% if data %}<h2>Data</h2>{{ table("data", data) }}{% endif %}
{% if profile %}<h2>Profile</h2>{{ table("profile", profile) }}{% endif %}

<h2>Settings</h2>
{% if differences %}<h3>Differences between the runs</h3>{{ table("differences", differences) }}{% endif %}
<details{{ " open" if runs | length == 1 }}><summary>All settings</summary>
{{ table("settings", settings) }}</details>
</body>
</html>
""")
