"""The final message of each command, and the tables that commands print."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from gpu_sampling.cli.terminal import format_command, format_path
from gpu_sampling.utils.formatting import format_table

if TYPE_CHECKING:
    from gpu_sampling.detector.batch_scoring import ScoringTotals
    from gpu_sampling.job.context import JobContext
    from gpu_sampling.job.dataset.adding import Addition
    from gpu_sampling.reports.files import Report
    from gpu_sampling.sheets.exchange import ExportedSheet
    from gpu_sampling.simulation.trials import SimulationResult

# 0.5% of the training pool is out of distribution by construction, so ten times that is not chance.
_OOD_WARNING_FRACTION = 0.05

_METHOD_NAMES = {"adaptive": "adaptive grid", "2rs": "2RS", "srs": "SRS"}


def format_sample_message(n_rows: int, output: str | None) -> str:
    return (
        f"Drew {n_rows:,} rows{_format_destination(output)}. Next: label them. The sum of 1/probability "
        "over the rare ones estimates how many the pool holds."
    )


def format_pick_message(context: JobContext, sheet: ExportedSheet) -> str:
    positive, negative = sheet.class_names or ("yes", "no")
    advice = " Answer every row: blanks widen the estimates." if sheet.is_audit else ""
    if sheet.duplicate_count:
        advice += f" Your answers also serve {sheet.duplicate_count:,} drawn copies of these rows."
    return (
        f"{_format_unanswered(context, before=sheet.batch_number)}"
        f"In the label column of the {sheet.n_rows:,} rows, put {positive} for the rare class and {negative} "
        f"for the rest.{advice}\nNext: {_format_job_command(context, 'learn', sheet.path)}"
    )


def format_next_step(context: JobContext) -> str:
    disputed = ""
    if dispute_count := len(context.state.disputes):
        command = _format_job_command(context, "label")
        disputed = f"Rows on which labellers disagree: {dispute_count:,}. To decide them: {command}\n"
    return f"{disputed}{_format_unanswered(context)}Next: {_suggest_command(context)}"


def format_report_message(context: JobContext, report: Report) -> str:
    *first, last = map(
        format_path, filter(None, (report.page, report.found, report.suspects, report.detector))
    )
    written = f"Wrote {', '.join(first)} and {last}."
    if report.review:
        return f"{written}\nNext: {_suggest_command(context, reported=True)}"
    if not report.estimate.audited:
        written += " The suspects' probabilities are rough until an audit has been labelled."
    elif report.detector and context.get_evaluator().get_detector().training.positive_count:
        history = (
            ["--history", "EARLIER"] if context.config.columns and context.config.columns.history else []
        )
        command = format_command("score", report.detector, "TABLE", *history, "-o", "scores.csv")
        return f"{written}\nNext: open the report, or score a table: {command}"
    return f"{written}\nNext: open the report, or go on: {_suggest_command(context, reported=True)}"


def format_score_message(totals: ScoringTotals, output: str | None) -> str:
    destination = _format_destination(output)
    lines = [f"Scored {totals.row_count:,} rows{destination}: {totals.flagged_count:,} flagged."]
    if (fraction := totals.ood_count / totals.row_count) > _OOD_WARNING_FRACTION:
        lines.append(
            f"Warning: {totals.ood_count:,} rows ({fraction:.0%}) are out of the model's range, so their "
            "scores are guesses. Check the columns' units and categories, or start a job on this table."
        )
    if totals.drift and totals.drift.drifted:
        lines.append(f"{totals.drift}\nThe job's precision and recall may not hold here.")
        command = format_command("add", "TABLE", "--job", "DIR")
        return "\n".join([*lines, f"Next: correct the table if that is a fault, or else: {command}"])
    return "\n".join([*lines, "Next: look at the flagged rows, highest score first."])


def format_add_message(context: JobContext, addition: Addition) -> str:
    if context.state.target_recall:
        return f"The review must certify the larger pool anew.\nNext: {_suggest_command(context)}"
    audit = _format_job_command(context, "pick", "--audit", "--part", str(addition.part))
    if addition.drifted:
        pick = _format_job_command(context, "pick")
        return f"Next: label where the new rows differ: {pick} (or measure them: {audit})"
    return f"Next: measure the detector on the new rows: {audit}"


def format_key_values(values: Mapping[str, str]) -> str:
    width = max(map(len, values))
    return "\n".join(f"{name:{width}}  {value}" for name, value in values.items())


def format_simulation(result: SimulationResult) -> str:
    runs = len(result.seeds)
    return (
        f"{result.rows:,} rows, {result.positives:,} of them rare. Labels are chosen among "
        f"{result.pool_rows:,} rows and tested on\nthe other {result.rows - result.pool_rows:,}. "
        f"Figures are means of {runs} run{'s' if runs > 1 else ''}; AP is average precision.\n\n"
        f"{_format_curves(result)}\n\n"
        f"One batch of {result.budget:,} labels and a plain SVM, as in Tagawa's paper (means of "
        f"{result.batches:,}):\n{_format_one_batch(result)}\n\n"
        f"After the rounds, an audit of {result.audit_labels:,} more labels, against the truth in the "
        f"pool:\n{_format_audits(result)}"
    )


def _format_curves(result: SimulationResult) -> str:
    keys = ("average_precision", "f1", "precision", "recall")
    rows = (
        [name, f"{step['labels']:,}", f"{step['found']:.1f}", *(_format_number(step[key]) for key in keys)]
        for name, steps in (("in rounds", result.rounds), ("at random", result.random))
        for step in steps
    )
    headers = ["chosen", "labels", "rare found", "AP", "F1", "precision", "recall"]
    return format_table(headers, rows, has_names=True)


def _format_one_batch(result: SimulationResult) -> str:
    keys = ("ratio_error", "precision", "recall", "accuracy")
    rows = (
        [_METHOD_NAMES[method], f"{means['found']:.1f}", *(_format_number(means[key]) for key in keys)]
        for method, means in result.one_batch.items()
    )
    headers = ["drawn by", "rare found", "ratio error", "precision", "recall", "accuracy"]
    return format_table(headers, rows, has_names=True)


def _format_audits(result: SimulationResult) -> str:
    rows = [[str(seed)] for seed in result.seeds]
    for row, audit in zip(rows, result.audits, strict=True):
        for metric, spec in (("positives", ",.0f"), ("precision", ".2f"), ("recall", ".2f")):
            text = {key: _format_number(number, spec) for key, number in audit[metric].items()}
            interval = "-" if text["value"] == "-" else "{value} ({low} to {high})".format(**text)
            row += [interval, text["truth"]]
    headers = ["seed", "rare rows (95%)", "true", "precision (95%)", "true", "recall (95%)", "true"]
    return format_table(headers, rows, has_names=True)


def _format_number(value: float, spec: str = ".3f") -> str:
    return "-" if math.isnan(value) else format(value, spec)


def _format_destination(output: str | None) -> str:
    return f" into {output}" if output else ""


def _format_job_command(context: JobContext, *arguments: str | Path) -> str:
    assert context.directory is not None
    return format_command(*arguments, "--job", context.directory.path)


def _suggest_command(context: JobContext, reported: bool = False) -> str:
    rounds, pick = context.state.rounds, _format_job_command(context, "pick")
    if context.find_leakage():
        return f"{pick}, with --ignore or --keep as above"
    if target_recall := context.state.target_recall:
        step = context.get_review(context.state).compute_status(target_recall).next_step
        if step == "stop":
            return "nothing is left to read" if reported else _format_job_command(context, "report")
        commands = {"audit": _format_job_command(context, "pick", "--audit"), "pick": pick}
        return commands.get(step, "label the rows that have no label, and learn their sheets")
    if not rounds:
        return f"label a sheet and learn it, or {pick}"
    if not rounds[-1].trained_on and not reported:
        return _format_job_command(context, "report")
    if not rounds[-1].more_labels_help:
        return _format_job_command(context, "pick", "--audit")
    if not rounds[-1].total_positives:
        return f'{pick} (add --like "a phrase" or --like-rows R,R, if you know what you are looking for)'
    return f"{pick} (or add --audit, when you want estimates)"


def _format_unanswered(context: JobContext, before: float = math.inf) -> str:
    """Count only the sheets whose batch number is less than `before`."""
    counts = context.state.unanswered_counts.items()
    text = ", ".join(f"{count:,} on sheet {number}" for number, count in counts if number < before)
    return f"Rows still without a label: {text}. They can be learnt at any time.\n" if text else ""
