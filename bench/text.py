"""Accuracy on text against a TF-IDF baseline and ASReview's default model, and speed on text.

    python bench/text.py --data DIR [--seeds 5] [accuracy] [cold] [threshold] [useless] [round] [speed]

These download two models, and need the `embeddings` extra:

    python bench/text.py --data DIR embeddings search overhead

ASReview pins its own libraries, so run it in a separate environment:

    python bench/text.py --data DIR asreview

docs/developing.md says where the data comes from.
"""

import argparse
import csv
import tempfile
import time
from contextlib import suppress
from copy import copy
from functools import partial
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.feature_extraction.text import HashingVectorizer, TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, f1_score, precision_recall_curve
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_union

ROUNDS = (40, 20, 20, 20)
SCHEDULES = {"rounds of 40, 20, 20, 20": ROUNDS, "rounds of 10": (10,) * 10}
N_PSEUDO_NEGATIVES = 300
VECTORS_BY_MODEL = {}  # and then by text
EMBEDDING_MODELS = ("minishlab/potion-base-8M", "sentence-transformers/all-MiniLM-L6-v2")


def load_sms(data_directory):
    """Return one task, with the spam subsampled to 100 messages."""
    frame = pd.read_csv(
        data_directory / "files" / "sms.tsv", sep="\t", names=["class", "text"], quoting=csv.QUOTE_NONE
    )
    frame = frame.drop(np.random.default_rng(0).permutation(np.flatnonzero(frame["class"] == "spam"))[100:])
    return [(frame[["text"]], (frame["class"] == "spam").to_numpy())]


def load_banking(data_directory):
    """Every 13th intent in name order is the rare class of one task."""
    frame = pd.read_csv(data_directory / "files" / "banking77.csv")
    intents = sorted(set(frame["category"]))[::13]
    return [(frame[["text"]], (frame["category"] == intent).to_numpy()) for intent in intents]


def load_abstracts(data_directory):
    """Return one task: the studies that a systematic review included."""
    frame = pd.read_csv(data_directory / "files" / "kitchenham_2010.csv.gz")
    texts = frame["title"] + " " + frame["abstract"].fillna("")
    return [(texts.to_frame("text"), frame["label_included"].to_numpy() == 1)]


def evaluate_method(method, tasks, rounds, n_seeds, has_known_positive=True, metric=average_precision_score):
    """Return each run's `metric` on a held-out 30%. A known positive counts in the first round."""
    results = []
    for X, y in tasks:
        for seed in range(n_seeds):
            pool, test = train_test_split(np.arange(len(y)), test_size=0.3, stratify=y, random_state=seed)
            positive_row = np.random.default_rng(seed).choice(np.flatnonzero(y[pool]))
            initial_rows = [positive_row] if has_known_positive else []
            sizes = (rounds[0] - len(initial_rows), *rounds[1:])
            scores = method(X.iloc[pool], y[pool], initial_rows, sizes, seed, X.iloc[test])
            results.append(metric(y[test], scores))
    return np.array(results)


def run_job(pool, y, initial_rows, sizes, seed, test, **settings):
    import gpu_sampling as gs

    job = gs.Job(pool, random_state=seed, **settings)
    job.learn(initial_rows, y[initial_rows])
    for size in sizes:
        rows = job.pick(size)
        job.learn(rows, y[rows])
    return job.detector.decision_function(test)


class TfidfScript:
    """TF-IDF and a logistic regression, with random pseudo-negatives and uncertainty sampling."""

    def __init__(self, pool, seed, uses_characters=True):
        characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 4), sublinear_tf=True)
        words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
        self.vectoriser = make_union(characters, words) if uses_characters else words
        self.X = self.add_intercept(self.vectoriser.fit_transform(pool["text"]))
        self.model = LogisticRegression(class_weight="balanced", solver="newton-cg", fit_intercept=False)
        self.shuffled, self.rows, self.labels = np.random.default_rng(seed).permutation(len(pool)), [], []

    @staticmethod
    def add_intercept(X):
        """As a column, the intercept is penalised like any other weight."""
        return sparse.hstack([X, np.ones((X.shape[0], 1))], "csr")

    def learn(self, rows, labels):
        self.rows.extend(rows)
        self.labels.extend(labels)
        rows = np.append(self.rows, self.shuffled[~np.isin(self.shuffled, self.rows)][:N_PSEUDO_NEGATIVES])
        y = np.append(self.labels, np.zeros(len(rows) - len(self.rows), bool))
        self.model.fit(self.X[rows], y, np.where(np.arange(len(rows)) < len(self.rows), 10, 3))

    def pick(self, size):
        order = np.argsort(abs(self.model.decision_function(self.X)))
        return order[~np.isin(order, self.rows)][:size]


def run_baseline(pool, y, initial_rows, sizes, seed, test):
    script = TfidfScript(pool, seed)
    script.learn(initial_rows, y[initial_rows])
    for size in sizes:
        rows = script.pick(size)
        script.learn(rows, y[rows])
    return script.model.decision_function(script.add_intercept(script.vectoriser.transform(test["text"])))


def run_asreview(pool, y, initial_rows, sizes, seed, test):
    """ASReview also needs an initial negative, which is not counted as a label."""
    from asreview import ActiveLearningCycle
    from asreview.models.models import get_ai_config

    cycle = ActiveLearningCycle.from_meta(get_ai_config()["value"])
    pool, test = (pd.DataFrame({"title": "", "abstract": frame["text"]}) for frame in (pool, test))
    X = cycle.transform(pool)
    labelled = [*initial_rows, np.random.default_rng(seed).choice(np.flatnonzero(~y))]
    for size in (*sizes, 0):
        cycle.fit(X[labelled], y[labelled].astype(int))
        order = cycle.rank(X)
        labelled += order[~np.isin(order, labelled)][:size].tolist()
    return cycle.classifier.decision_function(cycle.feature_extractor.transform(test))


def compare_methods(methods, data_directory, n_seeds):
    print("| 100 labels, one a known positive | | sms.tsv | banking77.csv |\n|---|---|---|---|")
    for schedule, rounds in SCHEDULES.items():
        for name, method in methods.items():
            results = (
                evaluate_method(method, load(data_directory), rounds, n_seeds)
                for load in (load_sms, load_banking)
            )
            print(f"| {schedule} | {name} |", *(f"{values.mean():.3f} |" for values in results), flush=True)


def evaluate_cold_start(data_directory, n_seeds):
    results = evaluate_method(
        run_job, load_sms(data_directory), ROUNDS, 4 * n_seeds, has_known_positive=False
    )
    print(f"With no known positive, sms.tsv reached 0.9 in {(results >= 0.9).sum()} runs of {len(results)}.")

    import gpu_sampling as gs

    ((X, y),) = load_abstracts(data_directory)
    counts = [y[gs.Job(X, random_state=seed).pick(40)].sum() for seed in range(8 * n_seeds)]
    print(f"Positives in 40 abstracts: {np.mean(counts):.2f} if queried, and {40 * y.mean():.2f} if random.")


def evaluate_threshold(data_directory, n_seeds):
    def compute_f1_scores(y, scores):
        precision, recall, _ = precision_recall_curve(y, scores)
        return f1_score(y, scores > 0), np.max(2 * precision * recall / (precision + recall + 1e-12))

    print("| F1 after 100 labels | default threshold | best threshold |\n|---|---|---|")
    for name, load in (("sms", load_sms), ("banking77", load_banking), ("kitchenham_2010", load_abstracts)):
        results = evaluate_method(run_job, load(data_directory), ROUNDS, n_seeds, metric=compute_f1_scores)
        print(f"| {name} |", *(f"{value:.2f} |" for value in results.mean(axis=0)), flush=True)


def evaluate_noise_column(data_directory, n_seeds):
    """Add a column of random messages to at most 6,000 rows of each numeric table."""
    ((messages, _),) = load_sms(data_directory)
    rng, means = np.random.default_rng(0), []
    for path in sorted(data_directory.glob("tables/*.npz")):
        X, y = np.load(path)["X"], np.load(path)["y"] > 0
        rows = rng.permutation(len(y))[:6000]
        numeric = pd.DataFrame(X[rows]).add_prefix("x")
        frames = numeric, numeric.assign(text=rng.choice(messages["text"], len(rows)))
        means.append(
            [evaluate_method(run_job, [(frame, y[rows])], ROUNDS, n_seeds).mean() for frame in frames]
        )
        print(path.stem, *np.round(means[-1], 3), flush=True)
    print("Without and with a noise text column: {:.3f} and {:.3f}.".format(*np.mean(means, axis=0)))


def memoize_embeddings():
    """Return a context in which all jobs together encode each text once."""
    from gpu_sampling.preprocessing.embedding_model import EmbeddingModel

    def encode_new_texts(model, texts, encode=EmbeddingModel.encode_texts):
        known = VECTORS_BY_MODEL.setdefault(model.name, {})
        if new_texts := [text for text in texts if text not in known]:
            known.update(zip(new_texts, encode(model, new_texts), strict=True))
        return np.array([known[text] for text in texts])

    return patch.object(EmbeddingModel, "encode_texts", encode_new_texts)


def compare_embedding_models(data_directory, n_seeds):
    """The corpora that have one task get three times the seeds."""
    corpora = (load_banking, n_seeds), (load_sms, 3 * n_seeds), (load_abstracts, 3 * n_seeds)
    print("| AP after 100 labels | banking77.csv | sms.tsv | kitchenham_2010 |\n|---|---|---|---|")
    for name in (None, *EMBEDDING_MODELS):
        method = partial(run_job, embedding_model=name)
        with memoize_embeddings():
            results = [evaluate_method(method, load(data_directory), ROUNDS, n) for load, n in corpora]
        print(f"| {name or 'n-grams alone'} |", *(f"{values.mean():.3f} |" for values in results), flush=True)


def evaluate_search(data_directory, n_seeds):
    """Search banking77.csv for the name of each intent, such as "card arrival"."""
    import gpu_sampling as gs

    frame = pd.read_csv(data_directory / "files" / "banking77.csv")
    for name in (None, *EMBEDDING_MODELS):
        with memoize_embeddings():
            job, precisions = gs.Job(frame[["text"]], random_state=0, embedding_model=name), []
            for intent in sorted(set(frame["category"])):
                rows = []
                with suppress(gs.InputError):  # no row has the phrase's words
                    rows = copy(job).pick(20, like=intent.replace("_", " "))
                precisions.append((frame["category"][rows] == intent).sum() / 20)
        print(f"{name or 'n-grams alone'}: {np.mean(precisions):.2f} of the first 20 rows have the intent.")


def measure_embedding_overhead(data_directory, n_seeds):
    """Compare the CPU time that a model adds to opening a stored job with that of its own `encode`."""
    import gpu_sampling as gs
    from gpu_sampling.preprocessing.embedding_model import EmbeddingModel

    def measure_cpu_time(function, argument):
        start = time.process_time()
        function(argument)
        return time.process_time() - start

    def open_job(name):
        with tempfile.TemporaryDirectory() as directory:
            gs.Job(path, directory=directory, features=["text"], device="cpu", embedding_model=name)

    texts = pd.read_csv(path := data_directory / "files" / "banking77.csv")["text"].unique().tolist()
    for name, repeat_count in zip(EMBEDDING_MODELS, (3 * n_seeds, max(1, n_seeds // 5)), strict=True):
        transformer = EmbeddingModel.from_name(name, "cpu")._get_transformer()
        calls = (transformer.encode, texts), (open_job, name), (open_job, None)
        seconds = np.array([[measure_cpu_time(*call) for call in calls] for _ in range(repeat_count)])
        own, embedded, plain = seconds.T
        print(f"{name}: {np.median(own):.2f} s, and {np.median((embedded - plain) / own - 1):+.1%} in a job.")


def measure_rounds(data_directory, n_seeds):
    """CPU time of `learn` and `pick` on 1,704 abstracts, from 20 to 200 labels. The methods take turns."""
    import gpu_sampling as gs

    ((frame, y),) = load_abstracts(data_directory)
    with tempfile.TemporaryDirectory() as directory:
        frame.to_csv(path := Path(directory, "pool.csv"), index=False)
        factories = {
            "job on a frame": lambda seed: gs.Job(frame, random_state=seed),
            "job on a file": lambda seed: gs.Job(path, random_state=seed),
            "TF-IDF script": partial(TfidfScript, frame),
            "TF-IDF script, words only": partial(TfidfScript, frame, uses_characters=False),
        }
        times = {name: [] for name in factories}
        for seed, (name, make_method) in product(range(n_seeds), factories.items()):
            timestamps = [time.process_time()]
            method, rows = make_method(seed), np.random.default_rng(seed).choice(np.flatnonzero(y), 1)
            for _ in range(11):
                method.learn(rows, y[rows])
                rows = method.pick(20)
                timestamps.append(time.process_time())
            times[name].append(np.diff(timestamps))
    print("| CPU-seconds | opening and first round | mean later round | median |\n|---|---|---|---|")
    for name, seconds in times.items():
        first, later = np.hsplit(np.array(seconds), [1])
        print(f"| {name} | {np.median(first):.2f} | {later.mean():.3f} | {np.median(later):.3f} |")


def measure_speed(data_directory, n_seeds):
    import harness

    import gpu_sampling as gs
    from gpu_sampling.io.arrow import to_string_array
    from gpu_sampling.preprocessing.encoders.ngrams import NgramFeatures

    print(harness.describe_machine())
    ((frame, y),) = load_sms(data_directory)
    rows = np.random.default_rng(0).integers(len(y), size=10**6)
    pool, y = frame.iloc[rows].reset_index(drop=True), y[rows]
    pool["text"] += " " + pool.index.astype(str)

    texts = pool["text"][:50_000].tolist()
    column = NgramFeatures(to_string_array(texts))
    reference = make_union(
        HashingVectorizer(analyzer="char", ngram_range=(2, 4), norm=None, alternate_sign=False),
        HashingVectorizer(token_pattern=r"\w+", ngram_range=(1, 2), norm=None, alternate_sign=False),
    )

    def encode_texts():
        column.compute_dense_projection()
        return sum(np.count_nonzero(csr.indices) for tile in column.iter_tiles() for csr in tile)

    ngram_count, seconds, _ = harness.measure_call(encode_texts)
    reference_count, reference_seconds, _ = harness.measure_call(lambda: reference.transform(texts).sum())
    assert 1 <= ngram_count / reference_count < 1.05  # NgramFeatures adds the n-grams at a text's two ends
    print(f"Encoding 50,000 messages on one core: {harness.format_duration(seconds)};", end=" ")
    print(harness.format_speedup("HashingVectorizer", reference_seconds / seconds, 5))

    job, times = gs.Job(pool, random_state=0), []
    job.learn([y.argmax()], [1])
    for size in ROUNDS:
        start = time.perf_counter()
        rows = job.pick(size)
        job.learn(rows, y[rows])
        times.append(harness.format_duration(time.perf_counter() - start))
    print("Rounds on a million messages:", ", ".join(times))

    with tempfile.TemporaryDirectory() as directory:
        detector_path = Path(directory, "detector.npz")
        job.detector.save(detector_path)
        for millions in (1, 4):
            path = Path(directory, f"{millions}.parquet")
            output_path = Path(directory, f"scores-{millions}.parquet")
            pd.concat([pool] * millions, ignore_index=True).to_parquet(path, row_group_size=50_000)
            seconds, peak = harness.measure_command("score", detector_path, path, "-o", output_path)
            print(
                f"Scoring {millions} million from Parquet: "
                f"{harness.format_duration(seconds)}, {peak / 1e6:.0f} MB"
            )


STUDIES = {
    "accuracy": partial(compare_methods, {"job": run_job, "baseline": run_baseline}),
    "cold": evaluate_cold_start,
    "threshold": evaluate_threshold,
    "useless": evaluate_noise_column,
    "round": measure_rounds,
    "speed": measure_speed,
    "embeddings": compare_embedding_models,
    "search": evaluate_search,
    "overhead": measure_embedding_overhead,
    "asreview": partial(compare_methods, {"asreview": run_asreview}),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("studies", nargs="*", metavar="STUDY", help=", ".join(STUDIES))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    for study in args.studies or list(STUDIES)[:-4]:
        STUDIES[study](args.data, args.seeds)
