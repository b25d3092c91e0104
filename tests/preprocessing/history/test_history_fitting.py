"""The choice of windows and features, and the spec's text and storage."""

import json

import numpy as np
import pandas as pd
import pytest
from history_tables import compute_matrix, fit_spec, make_events

import gpu_sampling as gs
from gpu_sampling.preprocessing.feature_store import compute_key
from gpu_sampling.preprocessing.history import fitting
from gpu_sampling.preprocessing.history.spec import HistorySpec

HOUR, DAY = 3600, 86_400


def make_payments(mean_gap):
    rng = np.random.default_rng(0)
    seconds = 1.7e9 + rng.exponential(mean_gap, (30, 100)).cumsum(axis=1).ravel()
    amounts = rng.lognormal(rng.normal(3, 1, 30).repeat(100), 0.3)
    return pd.DataFrame(
        {"time": pd.to_datetime(seconds, unit="s"), "user_id": np.arange(30).repeat(100), "amount": amounts}
    )


def make_sensors(n_columns, is_dependent):
    values = np.random.default_rng(0).normal(size=(2000, n_columns))
    frame = pd.DataFrame(values.cumsum(axis=0) if is_dependent else values).add_prefix("x")
    return frame.assign(step=np.arange(2000))


@pytest.mark.parametrize(
    ("mean_gap", "expected"), [(DAY / 2, (HOUR, DAY, 7 * DAY, 60 * DAY)), (2.5, (0.2, 5, 30, 300))]
)
def test_windows_follow_event_rate(mean_gap, expected):
    assert fit_spec(make_payments(mean_gap), "user_id").windows == pytest.approx(expected, rel=0.35)


def test_sampled_entities_give_windows_of_whole_table(monkeypatch):
    expected = fit_spec(make_payments(DAY / 2), "user_id").windows
    monkeypatch.setattr(fitting, "_SAMPLE_EVENTS", 1000)
    assert fit_spec(make_payments(DAY / 2).sample(frac=1, random_state=0), "user_id").windows == expected


def test_sample_is_not_limited_to_entities_with_one_event(monkeypatch):
    monkeypatch.setattr(fitting, "_SAMPLE_EVENTS", 100)
    frame = make_sensors(1, True).assign(site=np.arange(2000).clip(max=20))
    assert fit_spec(frame, "site", "step").entity_columns == ("site",)


def test_step_counter_gets_windows_in_steps():
    assert (
        "of one series, over 20 steps, 900 steps"
        in fit_spec(make_sensors(2, True), [], "step").describe_history()
    )


@pytest.mark.parametrize("windows", ["1d, 1h,30d", ["1 hour", "1d", "30d"], (HOUR, DAY, 30.0 * DAY)])
def test_windows_are_parsed(windows):
    assert fit_spec(make_events(), windows=windows).windows == (HOUR, DAY, 30 * DAY)


@pytest.mark.parametrize("windows", ["", "soon", "1h,0s", "-1d", [], [np.inf]])
def test_invalid_windows_are_rejected(windows):
    with pytest.raises(gs.InputError, match="`windows` must be positive durations"):
        fit_spec(make_events(), windows=windows)


def test_duration_is_rejected_for_numeric_time():
    with pytest.raises(gs.InputError, match="numbers in the unit of 'step'"):
        fit_spec(make_sensors(2, True), [], "step", "1h")


@pytest.mark.parametrize(
    ("entities", "time_column", "message"),
    [
        ("user", "time", "'user', which the table lacks"),
        ("user_id", "channel", "dates, times or numbers; got 'channel'"),
        ("time", "time", "'time' cannot be in"),
        ("row_id", "time", "No value of 'row_id' occurs at two different times"),
    ],
)
def test_unusable_columns_are_rejected(entities, time_column, message):
    with pytest.raises(gs.InputError, match=message):
        fit_spec(make_events().assign(row_id=range(400)), entities, time_column)


def test_feature_count_is_bounded():
    assert len(fit_spec(make_sensors(100, True), [], "step").features) == fitting.MAX_FEATURES


def test_bounded_features_cover_every_column_first():
    assert len(fit_spec(make_sensors(40, True), [], "step").value_columns) == 40


def test_only_dependent_columns_get_features():
    frame = make_sensors(8, False).assign(drifting=make_sensors(1, True)["x0"])
    assert fit_spec(frame, [], "step").value_columns == ("drifting",)


def test_constant_column_gives_finite_features():
    frame = make_sensors(1, True).assign(x0=0.0, x1=5.0)
    assert np.isfinite(compute_matrix(fit_spec(frame, [], "step"), frame)).all()


def test_spec_survives_json():
    spec = fit_spec(make_events())
    assert HistorySpec.from_dict(json.loads(json.dumps(spec.to_dict()))) == spec


def test_loaded_spec_has_same_store_key():
    state = fit_spec(make_events()).to_dict()
    assert compute_key(HistorySpec.from_dict(state).to_dict()) == compute_key(state)


def test_stored_feature_of_unknown_column_is_rejected():
    state = fit_spec(make_events()).to_dict()
    state["features"][-1][2] = "unknown"
    with pytest.raises(ValueError, match="stored columns"):
        HistorySpec.from_dict(state)


def test_output_names_are_unique():
    names = fit_spec(make_events()).output_names
    assert len(set(names)) == len(names)


@pytest.mark.parametrize(
    "expected",
    [
        "amount is 5.2× this user_id's 30-day mean",
        "time since this user_id's previous event is 1.5 hours",
        "this user_id's 1-day event count is 2",
    ],
)
def test_outputs_are_explained_in_natural_units(expected):
    spec = fit_spec(make_payments(DAY), "user_id", windows="1d,30d")
    times = pd.to_datetime(["2024-01-01 09:00", "2024-01-01 10:00", "2024-01-01 11:30"])
    row = compute_matrix(spec, pd.DataFrame({"time": times, "user_id": 1, "amount": [100, 100, 520]}))[-1]
    assert expected in [spec.explain_output(j, value) for j, value in enumerate(row)]
