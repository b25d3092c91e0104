"""Recording a batch of labels as one round."""

import logging
from dataclasses import replace

from gpu_sampling.job.context import JobContext
from gpu_sampling.job.evaluator import may_be_guaranteed
from gpu_sampling.job.label_log import LabelEntry
from gpu_sampling.job.state import Round, summarize_round

RELEASE_WARNING = "%s, so audit labels become training labels. Draw a new audit for estimates."

log = logging.getLogger("gpu_sampling")


def record_answers(
    context: JobContext, answers: list[LabelEntry], decide: bool, is_import: bool = False
) -> Round:
    """The caller holds the command lock."""
    before, after = context.state, context.state.add_answers(answers, decide)
    was_guaranteed = (
        may_be_guaranteed(before, context.parts)
        and context.model_cache.get_evaluator(before, context.parts).is_guaranteed()
    )
    # Old labels that cover some rows of an unfinished audit are not a random part of it.
    is_selective = is_import and after.imported_rows != before.imported_rows
    is_selective = is_selective and 0 < len(after.pending_audit_rows) < len(before.pending_audit_rows)
    is_guided = is_selective or context.may_follow_audit(after)
    after = after.release_audits() if is_guided else after
    change = context.measure_change(before, after) if after.labels != before.labels else None
    with context.transaction() as transaction:  # the page may have recorded labels since
        before = transaction.state.release_audits() if is_guided else transaction.state
        after = before.add_answers(answers, decide)
        round_ = summarize_round(before, after, change)
        entries = [entry._replace(round=round_.number) for entry in after.log[len(before.log) :]]
        if entries:
            rounds = [*before.rounds, round_] if after.labels != before.labels else before.rounds
            transaction.state = replace(before, log=[*before.log, *entries], rounds=rounds)
    if is_guided:
        cause = "These rows may have been chosen from the audit's errors"
        log.warning(
            RELEASE_WARNING, "These labels answer a biased part of the audit" if is_selective else cause
        )
    dispute_count = len(after.disputes.keys() - before.disputes.keys())
    if (round_.trained_on or round_.corrected or dispute_count) and was_guaranteed:
        log.warning("These labels withdraw the threshold's guarantee. It still follows its target.")
    if dispute_count:
        log.warning(
            "Rows on which this differs from another labeller: %d. Both labels are recorded, and the "
            "first applies until the dispute is resolved.",
            dispute_count,
        )
    if leakage := context.find_leakage():
        log.warning(leakage)
    return round_
