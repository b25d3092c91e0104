"""Bias and coverage of the out-of-sample precision and recall, against the unseen half of each table.

python bench/out_of_sample.py --data DIR [--group tables] [--seeds 5]

Each job has 100 picked labels and an audit of 300. It is evaluated then, and after 400 suspects are reviewed.
"""

import argparse

import numpy as np
from protocol import ROUNDS, load_tables

import gpu_sampling as gs

STAGES = ("after the audit", "after the review")
MAX_ROWS = 40_000


def evaluate_job(job, X_test, y_test):
    """Return (error, is covered, interval width) for precision and for recall."""
    flagged, estimate = np.asarray(job.detector.predict(X_test)) == 1, job.estimate()
    truths = y_test[flagged].mean() if flagged.any() else np.nan, flagged[y_test].mean()
    intervals = estimate.out_of_sample_precision, estimate.out_of_sample_recall
    return [
        (i.value - truth, np.nan if np.isnan(truth) else i.low <= truth <= i.high, i.high - i.low)
        for i, truth in zip(intervals, truths, strict=True)
    ]


def run_job(X, y, seed):
    pool, test = np.array_split(np.random.default_rng(seed).permutation(len(y))[:MAX_ROWS], 2)
    take_rows = getattr(X, "iloc", X).__getitem__
    job, results = gs.Job(take_rows(pool), random_state=seed, device="cpu"), []
    for steps in ([*((job.pick, n) for n in ROUNDS), (job.audit, 300)], [(job.suspects, 400)]):
        for step, n in steps:
            rows = step(n)
            job.learn(rows, y[pool][rows])
        results.append(evaluate_job(job, take_rows(test), y[test]))
    return results


def print_summary(name, results):
    for stage, means in zip(STAGES, np.nanmean(results, axis=0), strict=True):
        cells = (f"{bias:+.3f} | {coverage:.0%} | {width:.2f}" for bias, coverage, width in means)
        print(f"| {name} | {stage} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--group", default="tables")
    parser.add_argument("--seeds", type=int, default=5)
    args, all_results = parser.parse_args(), []
    print("| table | stage | precision: bias | coverage | width | recall: bias | coverage | width |")
    print("|---" * 8 + "|")
    for name, (X, y) in load_tables(args.data, args.group).items():
        results = [run_job(X, np.asarray(y) > 0, seed) for seed in range(args.seeds)]
        print_summary(name, results)
        all_results += results
    print_summary("all", all_results)


if __name__ == "__main__":
    main()
