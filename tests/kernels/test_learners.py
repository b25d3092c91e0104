"""A scikit-learn classifier as the learner of a job whose pool is on the device."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.ensemble import RandomForestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import gpu_sampling as gs

LEARNERS = [
    RandomForestClassifier(5),
    make_pipeline(StandardScaler(), SVC()),
    SVC(kernel="poly", degree=2),
    SVC(kernel="sigmoid"),
    GaussianNB(),
]


@pytest.mark.parametrize("learner", LEARNERS, ids=["forest", "scaled", "poly", "sigmoid", "host model"])
def test_custom_learner_matches_cpu(cuda, learner):
    X, y = gs.paper_pool(1500, 3)
    X = X.astype(np.float32)
    job = gs.Job(cuda.xp.asarray(X), random_state=0, device="cuda", learner=learner)
    for query in (job.pick, job.pick, job.audit):
        rows = query(30).get()
        job.learn(rows, y[rows])
    scores = job.detector.decision_function(cuda.xp.asarray(X)).get()
    assert type(learner).__name__ in job.detector.describe()
    assert_allclose(scores, job.detector.decision_function(X, device="cpu"), rtol=1e-3, atol=1e-3)
    assert job.estimate().flagged == (scores > 0).sum()
