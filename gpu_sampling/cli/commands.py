"""One function per command, `run_<command>`. Each imports only what it needs, to keep start-up fast."""

from __future__ import annotations

import json
from argparse import Namespace
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from gpu_sampling.cli import messages
from gpu_sampling.cli.arguments import format_flag
from gpu_sampling.cli.terminal import format_command, format_path, print_message
from gpu_sampling.execution.feature_batch import FeatureBatch
from gpu_sampling.io.options import ReadOptions
from gpu_sampling.io.sql import find_database
from gpu_sampling.preprocessing.history.request import HistoryRequest
from gpu_sampling.utils.errors import InputError
from gpu_sampling.utils.formatting import format_count, format_table

if TYPE_CHECKING:
    from gpu_sampling.job.job import Job
    from gpu_sampling.simulation.trials import SimulationResult


def run_demo(args: Namespace) -> None:
    from gpu_sampling.io import overwrite_policy
    from gpu_sampling.preprocessing.inputs import open_input
    from gpu_sampling.simulation import plots, synthetic, trials

    output = args.output or overwrite_policy.choose_output_path("gpu-sampling-demo.png")
    path = overwrite_policy.check_image_output(output, [], force=args.force)
    table = synthetic.write_payments(path.with_name("gpu-sampling-demo.csv"))
    print_message(f"{format_path(table)} has {synthetic.PAYMENTS_DESCRIPTION}\n")
    _, y = synthetic.make_payments()
    X, X_without_history = (
        open_input(table, history=history, device=args.device).source.take_rows(np.arange(len(y)))
        for history in (HistoryRequest(["customer", "shop"], "time"), HistoryRequest())
    )
    result = _simulate_and_print(args, X, y)
    baseline = trials.evaluate_rounds(X_without_history, y, args.budget, args.seed, args.device)
    plots.plot_learning_curves(path, result, (), baseline)
    score, baseline_score = (steps[-1]["average_precision"] for steps in (result.rounds, baseline))
    print_message(
        f"\nWith history features the AP is {score:.2f}. One run without gives {baseline_score:.2f}."
    )
    print_message(f"The plot is {format_path(path)}.")
    command = format_command("label", table, "--job", table.with_suffix(""))
    print_message(f"Next: {command} --entity-columns customer,shop --time-column time")


def run_simulate(args: Namespace) -> None:
    from gpu_sampling.io import overwrite_policy
    from gpu_sampling.simulation import known_labels, plots

    path = None
    if args.output:
        path = overwrite_policy.check_image_output(args.output, args.tables, force=args.force)
    settings: dict[str, Any] = _get_table_settings(args) | {"history": _get_history_request(args)}
    X, y = known_labels.read_labelled_table(args.tables, args.label, args.positive, args.negative, **settings)
    result = _simulate_and_print(args, X, y)
    if path:
        plots.plot_learning_curves(path, result, overwrite_policy.list_table_files(args.tables))
    print_message(f"\nNext, on a table without labels: {format_command('label', 'TABLE', '--job', 'DIR')}")


def run_sample(args: Namespace) -> None:
    from gpu_sampling.io.overwrite_policy import check_table_output
    from gpu_sampling.io.writers import write_rows
    from gpu_sampling.preprocessing.inputs import open_input
    from gpu_sampling.sampling import samples

    check_table_output(args.output, args.tables, force=args.force)
    data = open_input(args.tables, history=_get_history_request(args), **_get_table_settings(args))
    assert data.table is not None
    assert data.columns is not None
    print_message(data.columns.describe_columns())
    batch = samples.sample(data.source, args.n, args.method, random_state=args.seed, device=args.device)
    columns = {"row": batch.indices, "probability": batch.probabilities}
    write_rows(args.output, [(columns, data.table.take_cells(batch.indices))], inputs=data.table.paths)
    print_message(messages.format_sample_message(args.n, args.output))


def run_label(args: Namespace) -> None:
    from gpu_sampling.job.job import get_context
    from gpu_sampling.sheets.exchange import set_class_names
    from gpu_sampling.web.app import run_server
    from gpu_sampling.web.context import AppContext

    def print_url(url: str) -> None:
        print(url)
        print_message("Label at that address. Each label is saved at once; press Ctrl-C here to stop.")

    def open_job() -> Job:
        store = get_context(job := _create_or_open_job(args)).store
        with store.transaction() as transaction:
            if class_names := _get_class_names(args):
                set_class_names(store, transaction, class_names)
            flags = {"instructions": args.instructions, "overlap": args.overlap}
            if settings := {name: value for name, value in flags.items() if value is not None}:
                labeling = transaction.state.labeling._replace(**settings)
                transaction.state = replace(transaction.state, labeling=labeling)
        return job

    if not 0 <= (args.overlap or 0) <= 1:
        raise InputError(f"--overlap must be a fraction from 0 to 1; got {args.overlap:g}.")
    context = AppContext(args.name or "", format_flag, format_command("pick", "--audit"))
    run_server(context, open_job, args.port, print_url, open_browser=not args.no_browser)


def run_pick(args: Namespace) -> None:
    from gpu_sampling.job.job import get_context
    from gpu_sampling.sheets.exchange import export_sheet

    if args.part is not None and not args.audit:
        raise InputError("--part requires --audit. Other picks are drawn from the whole pool.")
    class_names, job = _get_class_names(args), _create_or_open_job(args)
    context = get_context(job)
    with context.hold_command_lock():
        if (
            not context.state.batches
            or args.features
            or args.ignore
            or args.keep
            or _get_history_request(args)
        ):
            print_message(context.describe_pool(lambda options: " ".join(map(format_flag, options))))
        query = {name: getattr(args, name) for name in ("audit", "like", "part", "strategy")}
        sheet = export_sheet(job, args.n, f".{args.format}", class_names, **query)
        print(format_path(sheet.path))
        print_message(messages.format_pick_message(context, sheet))


def run_learn(args: Namespace) -> None:
    from gpu_sampling.job.job import get_context
    from gpu_sampling.sheets.exchange import import_sheet

    class_names, options, job = _get_class_names(args), _get_read_options(args), _open_job(args)
    with get_context(job).hold_command_lock():
        round_ = import_sheet(
            job, args.sheet, class_names, options, args.name, correct=args.correct, any_row=args.any_row
        )
        print(round_)
        if get_context(job).state.target_recall:
            print(job.get_review_status())
        print_message(messages.format_next_step(get_context(job)))


def run_import_labels(args: Namespace) -> None:
    from gpu_sampling.job.job import get_context

    job = _open_job(args)
    names = ("label_column", "kind_column", "positive", "negative", "correct", "skip_unknown")
    settings = {name: getattr(args, name) for name in names}
    labels = find_database(args.labels, args.query) or args.labels
    print(job.import_labels(labels, **settings, options=_get_read_options(args)))
    print_message(messages.format_next_step(get_context(job)))


def run_export_labels(args: Namespace) -> None:
    job, output = _open_job(args), args.output or args.file
    job.export_labels(output, force=args.force)
    print_message(f"Wrote {format_count(len(job.labels), 'label')} to {output or 'standard output'}.")
    if output:
        print_message(f"Next, in another job: {format_command('import-labels', output, '--job', 'DIR')}")


def run_add(args: Namespace) -> None:
    from gpu_sampling.io.overwrite_policy import list_table_files
    from gpu_sampling.job.dataset.adding import exclude_added_files
    from gpu_sampling.job.directory import JobDirectory
    from gpu_sampling.job.job import get_context

    options = _get_read_options(args)
    exclude_added_files(JobDirectory(args.job), args.tables, args.table)
    job = _open_job(args)
    context = get_context(job)
    if context.has_followed and {path.resolve() for path in list_table_files(args.tables)} <= {
        *context.sources
    }:
        return print_message(messages.format_next_step(context))  # its own table has grown
    addition = job.add(args.tables, options=options)
    print(addition)
    print_message(messages.format_add_message(context, addition))


def run_report(args: Namespace) -> None:
    from gpu_sampling.job.job import get_context
    from gpu_sampling.reports.files import check_report_paths, write_report

    job = _open_job(args)
    context = get_context(job)
    part = context.validate_part(args.part)
    target = {name: getattr(args, name) for name in ("flags", "precision", "recall")}
    if args.no_target or args.guaranteed or any(value is not None for value in target.values()):
        check_report_paths(context, force=args.force)  # so that a refused command stores no target
        job.set_threshold(**target, guaranteed=args.guaranteed)
    if args.target_recall is not None:
        check_report_paths(context, force=args.force)
        context.set_target_recall(args.target_recall)
    with context.hold_snapshot():
        estimate = job.estimate(part)
        report = write_report(job, args.n, format_command("pick", "--audit"), force=args.force)
        tables: dict[str, Any] = {"workload": job.workload(part=part)} if args.workload else {}
        tables |= {"plan": job.plan_audit(part=part)} if args.plan else {}
        tables |= {"kinds": job.review_kinds()} if context.state.subclass_counts else {}
        message = messages.format_report_message(context, report)
    if args.json:
        sections = {name: table.to_json() for name, table in tables.items()}
        print(_format_json(report.to_json() | estimate.to_json() | sections))
    elif report.review and not estimate.audited:
        print(report.review, *tables.values(), sep="\n\n")
    else:
        print(*filter(None, [report.review]), estimate, *tables.values(), sep="\n\n")
    print_message(message)


def run_score(args: Namespace) -> None:
    from gpu_sampling.detector.batch_scoring import write_scores
    from gpu_sampling.detector.serialization import load

    detector = load(args.detector, device=args.device, embedding_model=args.embedding_model)
    flags = {"force": args.force, "explain": args.explain, "only_flagged": args.flagged}
    flags["history"] = _get_history_tables(args)
    totals = write_scores(detector, args.detector, args.tables, args.output, _get_read_options(args), **flags)
    print_message(messages.format_score_message(totals, args.output))


def run_export_onnx(args: Namespace) -> None:
    output = args.output or args.file or f"{args.job.rstrip('/')}/detector.onnx"
    _open_job(args).export_onnx(output, kinds=args.kinds, force=args.force)
    print(output)
    print_message(f"Next, for a table's inputs: {format_command('onnx-inputs', 'DETECTOR', 'TABLE')}")


def run_onnx_inputs(args: Namespace) -> None:
    from gpu_sampling.detector.onnx_export.inputs import write_onnx_inputs

    settings = _get_read_options(args), _get_history_tables(args), args.device
    count = write_onnx_inputs(args.detector, args.tables, args.output, *settings, force=args.force)
    print_message(f"Wrote the inputs of {format_count(count, 'row')} to {args.output or 'standard output'}.")


def run_info(args: Namespace) -> None:
    from gpu_sampling.cli import installation

    print(messages.format_key_values(installation.describe_installation()))
    if args.check or args.bench:
        _run_gpu_checks(args)
    demo_flags = ["--device", "cuda"] if args.check else []
    print_message(f"Next: {format_command('demo', *demo_flags)}")


def _run_gpu_checks(args: Namespace) -> None:
    from gpu_sampling.cli import gpu_checks

    if args.check:
        results = gpu_checks.check_kernels()
        print("\n" + messages.format_key_values(results))
        if set(results.values()) != {gpu_checks.PARITY_OK}:
            print_message("The GPU disagrees with the CPU. Use --device cpu, and report this as a bug.")
            raise SystemExit(1)
    if args.bench:
        print("\n" + format_table(*gpu_checks.benchmark_scans(), has_names=True))


def _create_or_open_job(args: Namespace) -> Job:
    settings = {"options": _get_read_options(args), "random_state": args.seed}
    names = ("label_column", "positive", "negative")
    return _open_job(args, args.tables, **settings, **{name: getattr(args, name) for name in names})


def _open_job(args: Namespace, tables: list[str] | None = None, **settings: Any) -> Job:
    from gpu_sampling.job.job import Job

    names = ("features", "ignore", "keep", "id_column", "embedding_model", *HistoryRequest._fields)
    settings |= {name: getattr(args, name, None) for name in names}
    return Job(tables or args.table, directory=args.job, device=args.device, **settings)


def _get_read_options(args: Namespace) -> ReadOptions | None:
    """Return None if no read flag was given, so that a job's stored options apply."""
    values = {field.name: getattr(args, field.name, None) for field in fields(ReadOptions)}
    specified: dict[str, Any] = {name: value for name, value in values.items() if value is not None}
    return ReadOptions(**specified) if specified else None


def _get_table_settings(args: Namespace) -> dict[str, Any]:
    names = ("features", "ignore", "embedding_model", "device")
    return {"options": _get_read_options(args)} | {name: getattr(args, name) for name in names}


def _get_history_request(args: Namespace) -> HistoryRequest:
    return HistoryRequest(args.entity_columns, args.time_column, args.windows)


def _get_history_tables(args: Namespace) -> Any:
    source = find_database(args.history or [], args.history_query)
    return [source.make_temporary_snapshot()] if source else args.history


def _get_class_names(args: Namespace) -> tuple[str, str] | None:
    if args.positive is None and args.negative is None:
        return None
    positive = "yes" if args.positive is None else args.positive
    return positive, "no" if args.negative is None else args.negative


def _simulate_and_print(args: Namespace, X: FeatureBatch, y: np.ndarray) -> SimulationResult:
    from gpu_sampling.simulation.trials import run_simulation

    result = run_simulation(X, y, args.budget, range(args.seed, args.seed + args.runs), args.device)
    print(_format_json(vars(result)) if args.json else messages.format_simulation(result))
    return result


def _format_json(record: Any) -> str:
    """JSON has no NaN or infinity, so they become null."""
    return json.dumps(json.loads(json.dumps(record), parse_constant=lambda _: None), indent=2)
