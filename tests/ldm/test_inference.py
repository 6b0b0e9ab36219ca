import mpmath
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pytest import approx

from tests.ldm.oracles import build, condition, random_parameters, smoothed, statsmodels_smoother, with_gaps
from thmm_ext.inference import dispatch
from thmm_ext.inference.kalman import system as kalman_system
from thmm_ext.models.ldm.model import LinearDynamicModel

CLOSE = {"rtol": 1e-8, "atol": 1e-9}


def model_k():
    return LinearDynamicModel(1, 1, [[1], [1]], 1, np.eye(2), 0, [0, 0], 0, 1)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(1, 9), st.integers(1, 17), st.sampled_from([None, 0, 1]), st.integers(0, 10**6))
def test_scores_and_moments_are_those_of_one_joint_gaussian(n, d, rank, seed):
    rng = np.random.default_rng(seed)
    parameters = random_parameters(rng, n, d, rank)
    X = [rng.standard_normal((length, d)) for length in rng.integers(1, 7, 7)]
    X[0], X[1] = with_gaps(rng, X[0]), with_gaps(rng, X[1], 0.9)
    model = build(parameters)
    scores, smooth, filtered = model.log_probability(X), model.smooth(X), model.filter(X)
    for i, x in enumerate(X):
        score, means, covariances = smoothed(parameters, x)
        assert scores[i].item() == approx(score, rel=1e-9)
        assert_allclose(smooth.means[i], means, **CLOSE)
        assert_allclose(smooth.covariances[i], covariances, **CLOSE)
        t = len(x) // 2
        _, means, covariances = smoothed(parameters, x[: t + 1])
        assert_allclose(filtered.means[i][t], means[t], **CLOSE)
        assert_allclose(filtered.covariances[i][t], covariances[t], **CLOSE)


@pytest.mark.parametrize("instruction_set", dispatch.instruction_sets())
@pytest.mark.parametrize(("n", "d", "share"), [(4, 8, 0), (4, 8, 0.1), (3, 1, 0), (5, 21, 0.1), (12, 39, 0)])
def test_long_ragged_sequences_match_statsmodels(monkeypatch, instruction_set, n, d, share):
    variant = __import__(f"thmm_ext._kernels.kalman_{instruction_set}_float64", fromlist=["Filter"])
    monkeypatch.setattr(kalman_system, "kernel", lambda *_: variant)
    rng = np.random.default_rng(n)
    parameters = random_parameters(rng, n, d)
    model = build(parameters)
    X = [with_gaps(rng, model.sample(1, T, T)[0].numpy(), share) for T in (256, 3, 400, 257, 129, 400)]
    scores, smooth, filtered = model.log_probability(X), model.smooth(X), model.filter(X)
    for i, x in enumerate(X):
        peer = statsmodels_smoother(parameters, x)
        assert scores[i].item() == approx(peer.llf, rel=1e-10)
        assert_allclose(smooth.means[i], peer.smoothed_state.T, **CLOSE)
        assert_allclose(smooth.covariances[i], peer.smoothed_state_cov.T, **CLOSE)
        assert_allclose(filtered.means[i], peer.filtered_state.T, **CLOSE)
        assert_allclose(filtered.covariances[i], peer.filtered_state_cov.T, **CLOSE)


def test_gains_that_never_settle_stay_exact():
    # A constant level seen through noise has a closed form.
    x = 3 + np.random.default_rng(0).standard_normal(20_000)
    model = LinearDynamicModel(1, 1, 1, 0, 1, 0, 0, 0, 1)
    X = [x[:, None], x[:100, None]]
    for values, score, means in zip(X, model.log_probability(X), model.smooth(X).means, strict=True):
        T, total = len(values), values.sum()
        exact = -0.5 * ((values**2).sum() - total**2 / (T + 1) + np.log(T + 1) + T * np.log(2 * np.pi))
        assert score.item() == approx(exact, rel=1e-11)
        assert_allclose(means, total / (T + 1), rtol=1e-10)


def test_one_frame_and_a_partly_missing_frame():
    assert model_k().log_probability([[[1, 1]]]).item() == approx(-2.720516544, abs=1e-9)
    x = np.array([[1, 1], [5, np.nan], [2, 2]])
    for X in ([x], x[None], np.ma.masked_invalid(x[None])):
        assert model_k().log_probability(X).item() == approx(-10.950754374, abs=1e-9)
        assert_allclose(model_k().smooth(X).means[0][:, 0], [1.206897, 2.827586, 2.275862], atol=1e-6)


def test_an_ill_conditioned_filter():
    eye = np.eye(2)
    model = LinearDynamicModel(2, [[1, 1], [0, 1]], [1, 0], 1e-10 * eye, 1e-8, [0, 0], 0, [0, 0], 1e10 * eye)
    x = np.arange(5.0)[:, None]
    for X in ([x], [np.vstack([x, [[np.nan]]])]):
        assert model.log_probability(X).item() == approx(-1.959928974, abs=2e-9)
        means, covariances = model.smooth(X)
        assert_allclose(means[0][:5], np.column_stack([x, np.ones(5)]), atol=1e-9)
        values = np.linalg.eigvalsh(covariances[0])
        assert (values > 1e-11).all() and (values < 1e-7).all()


def test_an_outlier_is_scored_exactly():
    rng = np.random.default_rng(0)
    parameters, x = random_parameters(rng, 2, 3), rng.standard_normal((5, 3))
    x[2] = 1e4
    assert build(parameters).log_probability([x]).item() == approx(smoothed(parameters, x)[0], rel=1e-10)


@pytest.mark.parametrize(("offset", "dtype"), [(1e4, np.float32), (1e6, np.float32), (1e8, np.float64)])
@pytest.mark.parametrize("share", [0, 0.2])
def test_an_offset_costs_no_digits(offset, dtype, share):
    rng = np.random.default_rng(0)
    near = random_parameters(rng, 2, 3)._replace(observation_offsets=np.zeros(3))
    X = with_gaps(rng, (rng.standard_normal((2, 50, 3)) + offset).astype(dtype), share)
    far = build(near._replace(observation_offsets=np.full(3, offset)))
    assert_allclose(far.log_probability(X), build(near).log_probability(X.astype(float) - offset), rtol=1e-12)


def test_a_million_float32_frames_score_as_float64():
    model = build(random_parameters(np.random.default_rng(0), 2, 2))
    X = model.sample(1, 1_000_000, 0).float()
    assert model.log_probability(X).item() == approx(model.log_probability(X.double()).item(), rel=1e-12)


@pytest.mark.parametrize("share", [0, 0.3])
def test_forecasts_are_the_conditional_moments_of_later_frames(share):
    rng = np.random.default_rng(1)
    parameters = random_parameters(rng, 2, 3)
    X = [with_gaps(rng, rng.standard_normal((T, 3)), share) for T in (2, 60)]
    means, covariances = build(parameters).forecast(X, 3)
    for i, x in enumerate(X):
        _, mean, joint = condition(parameters, np.vstack([x, np.full((3, 3), np.nan)]))
        assert_allclose(means[i].ravel(), mean[-9:], **CLOSE)
        assert_allclose(covariances[i, 2], joint[-3:, -3:], **CLOSE)


def test_a_stream_equals_the_batch_and_survives_a_bad_piece():
    rng = np.random.default_rng(2)
    model = build(random_parameters(rng, 3, 2))
    x = with_gaps(rng, rng.standard_normal((90, 2)), 0.1)
    stream, pieces = model.stream(), []
    for piece in np.split(x, [1, 2, 40]):
        pieces.append(stream.update(piece))
        with pytest.raises(ValueError, match="features"):
            stream.update(np.ones((1, 3)))
    assert stream.log_probability == approx(model.log_probability([x]).item(), rel=1e-12)
    for streamed, whole in zip(zip(*pieces, strict=True), model.filter([x]), strict=True):
        assert_allclose(torch.cat(streamed), whole[0], **CLOSE)


def test_posterior_paths_have_the_joint_posterior():
    rng = np.random.default_rng(3)
    parameters, x = random_parameters(rng, 2, 2), with_gaps(rng, rng.standard_normal((3, 2)))
    paths = build(parameters).sample_paths(np.tile(x, (200, 1, 1)), 200, random_state=0)
    assert paths.shape == (200, 200, 3, 2)
    _, mean, joint = condition(parameters, x)
    assert_allclose(paths.reshape(-1, 6).mean(0), mean[:6], atol=0.03)
    assert_allclose(np.cov(paths.reshape(-1, 6).T), joint[:6, :6], atol=0.03)


def test_samples_have_the_joint_prior():
    parameters = random_parameters(np.random.default_rng(4), 2, 2)
    X = build(parameters).sample(100_000, 3, random_state=0)
    assert X.shape == (100_000, 3, 2)
    _, mean, joint = condition(parameters, np.full((3, 2), np.nan))
    assert_allclose(X.reshape(-1, 6).mean(0), mean[6:], atol=0.05)
    assert_allclose(np.cov(X.reshape(-1, 6).T), joint[6:, 6:], atol=0.02 * joint.max())


def eighty_digit_score(parameters, x):
    with mpmath.workdps(80):
        F, H, Q, R, b, d, m, P = (np.frompyfunc(mpmath.mpf, 1, 1)(value) for value in parameters)
        total = 0
        for frame in x:
            if (seen := ~np.isnan(frame)).any():
                error, S = (
                    frame[seen] - H[seen] @ m - d[seen],
                    H[seen] @ P @ H[seen].T + R[np.ix_(seen, seen)],
                )
                S = mpmath.matrix(S.tolist())
                inverse = np.array((S**-1).tolist())
                total -= (error @ inverse @ error + mpmath.log(mpmath.det(2 * mpmath.pi * S))) / 2
                gain = P @ H[seen].T @ inverse
                m, P = m + gain @ error, P - gain @ H[seen] @ P
            m, P = F @ m + b, F @ P @ F.T + Q
        return float(total)


@pytest.mark.parametrize("share", [0, 0.3])
@pytest.mark.parametrize(("n", "d"), [(3, 1), (3, 2), (2, 4)])
@pytest.mark.parametrize("hard", ["vague start", "tiny noise", "scales", "distant state"])
def test_hard_systems_match_eighty_digit_arithmetic(hard, n, d, share):
    rng = np.random.default_rng(n + d)
    F, H, Q, R, b, offsets, m, P = random_parameters(rng, n, d)
    if hard == "vague start":
        P = 1e10 * P
    elif hard == "tiny noise":
        R = 1e-10 * R
    elif hard == "scales":
        states, channels = np.geomspace(1e-4, 1e4, n), np.geomspace(1e-6, 1e6, d)
        F, H = F * np.outer(states, 1 / states), H * np.outer(channels, 1 / states)
        Q, P, R = Q * np.outer(states, states), P * np.outer(states, states), R * np.outer(channels, channels)
        b, m, offsets = b * states, m * states, offsets * channels
    else:
        F, m = np.eye(n), 1e8 * m
    parameters = (F, H, Q, R, b, offsets, m, P)
    x = with_gaps(rng, build(parameters).sample(1, 12, 0)[0].numpy(), share)
    score = build(parameters).log_probability([x]).item()
    assert score == approx(eighty_digit_score(parameters, x), rel=1e-9)


@pytest.mark.parametrize("n, d", [(1, 1), (3, 2), (2, 9)])
def test_steady_stretches_between_gaps_give_what_the_general_recursion_does(
    n, d, instruction_set, monkeypatch
):
    rng = np.random.default_rng(n)
    parameters = random_parameters(rng, n, d)
    X = list(build(parameters).sample(2, 1500, 0).numpy())
    X[0][700, 0] = X[1][[0, 383, 384, 1499]] = np.nan

    def results():
        model = build(parameters)
        found = [model.log_probability(X), *model.forecast(X, 2)]
        found += [
            part for moments in (model.filter(X), model.smooth(X)) for parts in moments for part in parts
        ]
        return [*found, *model.set_params(max_iter=1).fit(X, [0.5, 2]).parameters()]

    quick = results()
    monkeypatch.setattr(kalman_system, "TABLE_STEPS", 1)  # so that no steady state is known
    general = results()
    assert not torch.equal(quick[0], general[0]) or not torch.equal(quick[7], general[7])
    for ours, expected in zip(quick, general, strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-8, atol=1e-9)
