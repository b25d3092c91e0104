"""Time every feature on the CPU against the fastest peer libraries. Linux only: memory is read from /proc.

    python bench/speed.py [GROUP ...]

Prints Markdown tables. A figure in bold misses its target.
"""

import argparse
import logging
import warnings

import harness
import speed_commands
import speed_job
import speed_models
import speed_sampling

CASE_GROUPS = {
    "2rs": speed_sampling.iter_two_stage_cases,
    "adaptive": speed_sampling.iter_adaptive_cases,
    "fit": speed_models.iter_svm_fit_cases,
    "scoring": speed_models.iter_scoring_cases,
    "mixture": speed_models.iter_mixture_cases,
    "self-training": speed_models.iter_self_training_cases,
    "ensemble": speed_job.iter_ensemble_cases,
    "rounds": speed_job.iter_round_cases,
    "features": speed_job.iter_feature_cases,
    "growth": speed_job.iter_growth_cases,
}
COMMAND_GROUPS = {
    "commands": speed_commands.benchmark_commands,
    "job-commands": speed_commands.benchmark_job_commands,
    "workers": speed_commands.benchmark_workers,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "groups", nargs="*", help=f"any of {', '.join(CASE_GROUPS | COMMAND_GROUPS)}; all by default"
    )
    groups = parser.parse_args().groups or [*CASE_GROUPS, *COMMAND_GROUPS]
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print(harness.describe_machine())
    for group in groups:
        print()
        if group in COMMAND_GROUPS:
            COMMAND_GROUPS[group]()
        else:
            harness.run_cases(CASE_GROUPS[group]())


if __name__ == "__main__":
    main()
