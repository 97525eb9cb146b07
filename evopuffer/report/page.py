"""The HTML report: one file that has no scripts and loads nothing. All of its text is escaped here."""

import base64
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape

from evopuffer.config.loading import dump_config
from evopuffer.estimates import Estimate, format_estimate, format_interval
from evopuffer.report.constraints import verdict_lines
from evopuffer.report.diagnosis import finalist_name
from evopuffer.report.effects import NETWORK_SIZE, GeneEffect
from evopuffer.report.formatting import listed, measure_name
from evopuffer.report.record import RunRecord, flat_settings, grouped_for_scores
from evopuffer.storage.logs import Row
from evopuffer.text import counted, format_number

_MOST_MEMBERS = 8

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem; color: #222; }
h1, p { overflow-wrap: anywhere; }
img { width: 100%; margin-top: 1.5rem; }
table { border-collapse: collapse; margin: 1rem 0; display: block; overflow-x: auto; white-space: nowrap; }
th, td { text-align: left; padding: .2rem 1.1rem .2rem 0; border-bottom: 1px solid #ddd; }
pre { overflow-x: auto; background: #f6f6f6; padding: 1rem; }
.warning { background: #fff3cd; padding: .5rem 1rem; }
</style>
"""


def report_page(runs: Sequence[RunRecord], effects: Sequence[GeneEffect], images: Mapping[str, bytes]) -> str:
    """`images` holds the bytes of each PNG, by name."""

    def shown(*names: str) -> Iterator[str]:
        for name in (name for name in names if name in images):
            yield f'<img alt="{name} plot" src="data:image/png;base64,{base64.b64encode(images[name]).decode()}">'

    title = runs[0].title if len(runs) == 1 else f"{len(runs)} runs"
    parts = [_HEAD, f"<title>{escape(title)} - evopuffer</title>", f"<h1>{escape(title)}</h1>", *_across_seeds(runs)]
    headings = "run", "env", "seed", "winner", "score", "generations", "steps", "seconds"
    parts.append(_table(headings, map(_result, runs)))
    for run in runs:
        summary = run.summary or {}
        for warning in filter(None, [summary.get("warning"), *summary.get("diagnosis", [])]):
            parts.append(f'<p class="warning">{escape(run.folder.name)}: {escape(warning)}</p>')
    if len(runs) == 1:
        parts += _findings(runs[0])
    parts += shown("comparison", "seconds", "fitness", "ranges", "info")
    if len(runs) == 1:
        parts += _winner(runs[0])
    if effects:
        parts += ["<h2>What the genes did</h2>", *_effects(runs, effects), *shown("effects")]
    if len(runs) == 1:
        config = f"<details><summary>config.yaml</summary><pre>{escape(dump_config(runs[0].config))}</pre></details>"
        parts += ["<h2>Training</h2>", *shown("training", "family", "genes", "size"), "<h2>Config</h2>", config]
    return "\n".join([*parts, "</html>\n"])


def _result(run: RunRecord) -> tuple[object, ...]:
    summary, last = run.summary, run.summary or run.generations[-1]
    outcome = ("", "unfinished")
    if summary:
        outcome = summary["winner"], _estimate(summary["score"], summary["score_standard_error"]) or "unknown"
    counts = len(run.generations), f"{last['steps']:,}", f"{last['seconds']:,.0f}"
    return run.folder.name, run.title, run.config.train.seed, *outcome, *counts


def _across_seeds(runs: Sequence[RunRecord]) -> Iterator[str]:
    """Yield a table of the finished runs that differ only in their seeds, if there are such."""
    rows = []
    for label, group in grouped_for_scores(runs).items():
        summaries = [run.summary for run in group if run.summary]
        measures = {"score": [summary["score"] for summary in summaries]}
        for key in dict.fromkeys(key for summary in summaries for key in summary["score_info"]):
            measures[f"info: {key}"] = [summary["score_info"].get(key) for summary in summaries]
        for name, values in measures.items():
            if len(known := [value for value in values if value is not None]) > 1:
                estimate = Estimate.of(known)
                rows.append((label, name, len(known), format_interval(estimate.mean, estimate.interval)))
    if rows:
        yield _table(("runs", "measure", "seeds", "mean across seeds (95% interval)"), rows)


def _findings(run: RunRecord) -> Iterator[str]:
    summary = run.summary or {}
    if improvement := summary.get("improvement"):
        yield f"<p>{escape(improvement[0].upper() + improvement[1:])}.</p>"
    lists = {
        "Constraints": list(verdict_lines(summary.get("constraints", {}), run.config)),
        "What the search found": summary.get("findings"),
    }
    for title, lines in lists.items():
        if lines:
            yield f"<h2>{title}</h2>"
            yield "<ul>" + "".join(f"<li>{escape(line)}</li>" for line in lines) + "</ul>"


def _winner(run: RunRecord) -> Iterator[str]:
    summary, last = run.summary or {}, run.best_lineage()[-1]
    yield f"<h2>{'The winner' if summary else 'The fittest so far'}: member {run.best_member}</h2>"
    if summary.get("reason"):
        yield f"<p>Why it won: {escape(summary['reason'])}.</p>"
    yield from _finalists(run)
    yield from _last_members(run)
    shape = {"groups": last["groups"]} if "groups" in last else {"network": last["network"]}
    yield _table(("setting", "value"), flat_settings({"env.kwargs": last["env_genes"], "ppo": last["genes"], **shape}))
    if info := summary.get("score_info"):
        yield _table(("info", "mean over the winner's episodes"), info.items())


def _finalists(run: RunRecord) -> Iterator[str]:
    """Yield a table of the final pick, with those first that stayed in it longest."""
    summary, sign = run.summary or {}, run.config.fitness.sign

    def cells(finalist: Row) -> list[object]:
        name = finalist_name(finalist["origin"], finalist["member"], finalist["generation"], finalist["inputs"])
        mode = "greedy" if finalist["deterministic"] else "sampled"
        score = _estimate(finalist["mean"], finalist["standard_error"])
        return [name, mode, finalist["episodes"], score + ", beyond the limits" * bool(finalist["violation"])]

    def place(finalist: Row) -> tuple[int, float]:
        return -finalist["episodes"], math.inf if finalist["mean"] is None else -sign * finalist["mean"]

    if finalists := sorted(summary.get("finalists", ()), key=place):
        yield _table(("finalist", "actions", "episodes", "final pick"), map(cells, finalists))


def _last_members(run: RunRecord) -> Iterator[str]:
    """Yield a table of the last generation's members, if there are several."""
    rows = [row for row in run.metrics if row["generation"] == run.metrics[-1]["generation"]]
    sign, measure = run.config.fitness.sign, measure_name(run.config)
    rows.sort(key=lambda row: math.inf if row["fitness"] is None else -sign * row["fitness"])
    genes = [name for name in rows[0]["genes"] if len({row["genes"].get(name) for row in rows}) > 1]

    def cells(row: Row) -> list[object]:
        return [
            row["member"],
            _estimate(row["fitness"], row["fitness_standard_error"]),
            *(row["genes"].get(name) for name in genes),
            f"{row['parameters']:,}",
        ]

    if len(rows) > 1:
        headings = "member", f"last {measure}", *genes, "weights"
        yield _table(headings, map(cells, rows[:_MOST_MEMBERS]))


def _effects(runs: Sequence[RunRecord], effects: Sequence[GeneEffect]) -> Iterator[str]:
    run = runs[0]
    measure = measure_name(run.config)
    scope = (
        "over one generation, since members average their actors after each"
        if len(run.config.population.islands()) < run.config.population.size
        else "on average over training"
    )
    yield (
        f"<p>A gene's effect is the gap in {measure} between its best and worst values, {scope}. It comes from "
        f"{counted(len(effects[0].values), 'set')} of genes, and its interval holds for all genes at once. "
        "&ldquo;No evidence&rdquo; does not say that a gene does nothing: "
        "see how large an effect its interval allows.</p>"
    )

    def cells(gene: GeneEffect) -> tuple[str, ...]:
        interval = gene.effect - gene.margin, gene.effect + gene.margin
        effect = format_interval(gene.effect, interval, 3) if math.isfinite(gene.margin) else "too few members to tell"
        verdict = f"it or {listed(gene.rivals, ' or ')} matters" if gene.rivals else "matters"
        worked = _range(gene.name, *gene.range_that_worked) if gene.is_significant else ""
        tried = _range(gene.name, gene.values.min(), gene.values.max())
        return gene.name, verdict if gene.is_significant else "no evidence", effect, worked, tried

    yield _table(("gene", "finding", "effect (99% interval)", "range that worked", "range tried"), map(cells, effects))


def _range(gene: str, low: float, high: float) -> str:
    ends = dict.fromkeys(format_number(end, 4 if 0.9 < end < 1 else 3) for end in (low, high))
    return " to ".join(ends) + " weights" * (gene == NETWORK_SIZE)


def _estimate(mean: float | None, error: float | None) -> str:
    return "" if mean is None else format_estimate(mean, math.nan if error is None else error)


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        texts = (format_number(cell) if isinstance(cell, float) else str(cell) for cell in cells)
        return "<tr>" + "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts) + "</tr>"

    return "\n".join(["<table>", line("th", headings), *(line("td", row) for row in rows), "</table>"])
