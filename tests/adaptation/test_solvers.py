"""MADA and the ridge regression, against independent references."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.linear_model import Ridge as SklearnRidge

from ovs_jax import UserError
from ovs_jax.adaptation.solvers.interface import ProposalStatistics, compute_class_areas
from ovs_jax.adaptation.solvers.mada import Mada, compute_correlation
from ovs_jax.adaptation.solvers.presence import PresenceGate
from ovs_jax.adaptation.solvers.projection import Projection, apply_projections
from ovs_jax.adaptation.solvers.ridge import Ridge
from ovs_jax.data.text_embeddings import NegativeClasses, TextEmbeddings
from ovs_jax.training.closed_form.cross_validation import select_best_config


def normalize(x):
    return (x / np.linalg.norm(x, axis=-1, keepdims=True)).astype(np.float32)


def create_proposals(masks, labels, classes, rng, views=1, dim=6):
    masks, labels = np.array(masks, bool), np.array(labels)
    assignments = rng.dirichlet(np.ones(len(masks)), labels.shape).transpose(2, 0, 1)
    areas = [
        compute_class_areas(x, labels, classes)
        for x in (masks, assignments, np.ones_like(assignments[:1]))
    ]
    return ProposalStatistics(
        normalize(rng.normal(size=(len(masks), views, dim))),
        normalize(rng.normal(size=(len(masks), 3))),
        rng.dirichlet(np.ones(classes + 1), len(masks)).astype(np.float32),
        *areas[:2],
        areas[2][0],
        np.mean(assignments * (labels == -1), axis=(1, 2)),
    )


def create_random_batch(rng, count, classes, **sizes):
    images = [
        create_proposals(
            rng.random((7, 4, 5)) < 0.2,
            rng.integers(-1, classes + 1, (4, 5)),
            classes,
            rng,
            **sizes,
        )
        for _ in range(count)
    ]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *images)


def create_text(rng, classes, dim=6, views=1, negative_count=2):
    """The first class has two synonyms."""
    synonyms = np.array([[0, classes], *([c, c] for c in range(1, classes))])
    rows = normalize(rng.normal(size=(classes + 1, dim)))
    text = TextEmbeddings(rows, synonyms, np.zeros(len(rows), bool), np.array(False))
    return text, NegativeClasses(
        normalize(rng.normal(size=(negative_count, dim))), 50.0 * np.arange(1, views + 1)
    )


def test_compute_correlation_matches_manual_example():
    labels = [[0, 0, 1, 1], [0, 0, 1, -1]]  # Class 2 is absent, and one pixel is ignored.
    masks = [
        [[1, 1, 0, 0], [1, 1, 0, 0]],  # Exactly class 0.
        [[0, 1, 1, 1], [0, 0, 0, 1]],  # One pixel of class 0, two of class 1, and the ignored one.
        [[0, 0, 0, 0], [0, 0, 0, 1]],  # Only the ignored pixel.
    ]
    hits, misses = compute_correlation(
        create_proposals(masks, labels, 3, np.random.default_rng(0)), alpha=2
    )
    first, second = np.exp(2 * 4 / 8), np.exp(2 * 3 / 8)
    expected = [
        [first, -0.1 * first, -0.1 * first],
        [second / 6, second * 2 / 4, -0.1 * second],
        [-0.1, -0.1, -0.1],
    ]
    np.testing.assert_allclose((hits - 0.1 * misses)[:, :3], expected, rtol=1e-6)


@pytest.mark.parametrize(("seed", "classes", "mu2"), [(0, 3, 0.0), (1, 9, 0.7), (2, 1, 3.0)])
def test_mada_matches_gradient_ascent(seed, classes, mu2):
    rng, mada = np.random.default_rng(seed), Mada(mu1=1.5, penalty=0.2, alpha=0.5)
    batch, (text, negatives) = (
        create_random_batch(rng, 5, classes, views=2),
        create_text(rng, classes, views=2),
    )
    solved = mada.solve(
        mada.compute_statistics(batch), Mada.compute_up_projection(text, negatives)
    ).compute_matrix()

    parts = jax.vmap(lambda proposals: compute_correlation(proposals, 0.5))(batch)
    c = (parts[:, 0] - 0.2 * parts[:, 1]).reshape(-1, classes + 1)
    rows = text.embeddings
    e = normalize(np.vstack([rows[0] + rows[-1], rows[1:-1], negatives.embeddings.sum(axis=0)])).T
    for view in range(2):
        f = batch.embeddings[:, :, view].reshape(-1, 6).T

        def compute_objective(p, f=f):
            return (
                jnp.trace(c @ e.T @ p @ f)
                - 1.5 * jnp.sum((p - np.eye(6)) ** 2)
                - mu2 * jnp.sum(p**2)
            )

        p = jax.lax.fori_loop(
            0, 200, lambda _, p: p + 0.05 * jax.grad(compute_objective)(p), np.eye(6)
        )
        np.testing.assert_allclose(solved[view] * 1.5 / (1.5 + mu2), p, atol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_ridge_logit_changes_match_scikit_learn(seed):
    rng, ridge, dim = np.random.default_rng(seed), Ridge(strength=3, damping=0.05), 64
    batch, (text, negatives) = create_random_batch(rng, 6, 3, dim=dim), create_text(rng, 3, dim)
    for areas in (batch.areas, batch.assignment_weights):
        areas[0, ..., 1] = 0  # One image lacks a class.
    projection = ridge.solve(
        ridge.compute_statistics(batch), Ridge.compute_up_projection(text, negatives)
    )

    class_weights = batch.assignment_weights / np.sqrt(batch.areas[:, None] + 0.0025)
    targets = 3 * (
        class_weights / class_weights.sum(axis=2, keepdims=True) - batch.probabilities / 2 - 1 / 4
    )
    weights = class_weights.sum(axis=2) / class_weights.sum(axis=(1, 2))[:, None]
    foreground = batch.probabilities[..., :-1]
    absent = np.sum(foreground * (batch.areas[:, None, :-1] == 0), axis=2) / foreground.sum(axis=2)
    ignored_weights = (
        batch.ignored_areas * absent / np.sqrt(1.0025 - batch.areas.sum(axis=1, keepdims=True))
    )
    assert ignored_weights.any()
    targets = np.stack(
        [targets, 0 * targets]
    )  # The second copy is the proposals on ignored pixels.
    weights = np.stack([weights, ignored_weights / class_weights.sum(axis=(1, 2))[:, None]])
    x = np.concatenate([batch.embeddings[:, :, 0], batch.auxiliary_features], axis=2).reshape(
        -1, dim + 3
    )
    reference = SklearnRidge(0.05, fit_intercept=False).fit(
        np.tile(x, (2, 1)), targets.reshape(-1, 4), weights.ravel()
    )

    features = normalize(rng.normal(size=(5, dim + 3)))
    shifts, expected = (
        50 * projection.compute_shift(features[:, None])[:, 0],
        reference.predict(features),
    )
    np.testing.assert_allclose(shifts @ text.embeddings.T, expected[:, [0, 1, 2, 0]], atol=1e-2)
    np.testing.assert_allclose(shifts @ negatives.embeddings.T, expected[:, [3, 3]], atol=0.05)


@pytest.mark.parametrize("solver", [Mada(2, 0.1), Ridge(4, 0.01)])
def test_statistics_are_additive_and_skip_unlabelled_images(solver):
    rng, compute_statistics = np.random.default_rng(0), jax.jit(solver.compute_statistics)
    batch = create_random_batch(rng, 7, 4)
    unlabelled = jax.tree.map(
        lambda x: x[None], create_proposals(np.ones((7, 4, 5)), np.full((4, 5), -1), 4, rng)
    )
    total = compute_statistics(unlabelled)
    for part in ([5], [0, 3, 6], [4, 2, 1]):
        total = total.merge(
            compute_statistics(jax.tree.map(lambda x, part=part: x[np.array(part)], batch))
        )
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), total, compute_statistics(batch)
    )


@pytest.mark.parametrize("solver", [Mada(1e-3, 1), Ridge(1e3, 1e-4)])
def test_solve_is_finite_with_more_classes_than_dimensions(solver):
    rng = np.random.default_rng(0)
    batch = create_random_batch(rng, 1, 40)
    projection = solver.solve(
        solver.compute_statistics(batch), solver.compute_up_projection(*create_text(rng, 40))
    )
    assert np.isfinite(projection.compute_matrix()).all()
    assert np.abs(projection.compute_matrix()[0, :, :6] - np.eye(6)).max() > 0.01


def test_ridge_keeps_logit_of_class_without_examples():
    rng, ridge = np.random.default_rng(0), Ridge(8, 0.01)
    proposals = create_proposals(
        rng.random((7, 4, 5)) < 0.3, rng.integers(0, 2, (4, 5)), 3, rng, dim=32
    )
    text, negatives = create_text(rng, 3, 32)
    sums = ridge.compute_statistics(jax.tree.map(lambda x: x[None], proposals))
    projection = ridge.solve(sums, Ridge.compute_up_projection(text, negatives))
    shifts = (
        apply_projections(
            proposals.embeddings, proposals.auxiliary_features, [projection], np.ones(1)
        )
        - proposals.embeddings
    )
    changes = np.abs(50 * shifts[:, 0] @ text.embeddings.T).max(axis=0)
    assert changes[:2].min() > 0.5
    assert changes[2] < 1e-3


def test_apply_projections_interpolates_by_domain_weights():
    rng = np.random.default_rng(0)
    x, auxiliary = rng.normal(size=(5, 2, 6)), rng.normal(size=(5, 3))
    wide, square = (
        Projection(rng.normal(size=(2, 4, n)), rng.normal(size=(2, 4, 6))) for n in (9, 6)
    )
    combined = np.eye(6, 9) + 0.3 * (wide.compute_matrix() - np.eye(6, 9))
    combined = combined + 0.6 * np.pad(
        square.compute_matrix() - np.eye(6), ((0, 0), (0, 0), (0, 3))
    )
    expected = np.einsum(
        "vdf,qvf->qvd", combined, np.concatenate([x, np.stack([auxiliary] * 2, 1)], 2)
    )
    actual = apply_projections(x, auxiliary, [wide, None, square], np.array([0.3, 1, 0.6]))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_select_best_config_rejects_gain_from_single_image():
    def create_counts(intersections):
        return np.array([[[x], [100], [100]] for x in intersections])

    unchanged, outlier_gain, uniform_gain = (
        create_counts([50] * 6),
        create_counts([100, *[47] * 5]),
        create_counts([53] * 6),
    )
    assert outlier_gain.sum() > uniform_gain.sum()
    assert select_best_config(np.stack([outlier_gain, uniform_gain]), unchanged, [0, 0]) == (
        1,
        True,
    )
    assert (
        select_best_config(
            np.stack([create_counts([51] * 6), create_counts([52] * 6), uniform_gain]),
            unchanged,
            [0] * 3,
            0.5,
        )[0]
        == 1
    )
    assert not select_best_config(uniform_gain[None], unchanged, [3])[1]
    assert not select_best_config(outlier_gain[None], unchanged, [0])[1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mu": 1}, "Did you mean 'mu1'"),
        ({"mu1": 0}, "mu1 is 0"),
        ({"penalty": np.nan}, "is nan"),
        ({"alpha": "1"}, "alpha is '1'"),
    ],
)
def test_invalid_setting_is_named_in_error(settings, message):
    with pytest.raises(UserError, match=message):
        Mada.validate_settings(settings)


@pytest.mark.parametrize(
    ("score", "raised", "lowered"),
    [(12, 3, -2), (10.5, 1.5, -2), (9.5, 0, -2), (8, -2, -4), (0, -6, -8)],
)
def test_presence_gate_adds_class_only_to_high_scoring_images(score, raised, lowered):
    presence = PresenceGate(np.array(0), np.ones((1, 1)), np.array([9.0, 11.0]))
    features = jnp.array([score, score - 5]).reshape(2, 1, 1)
    gated = presence.gate_changes(features, jnp.array([[[2.0, -1.0]], [[-1.0, 1.0]]]))
    np.testing.assert_allclose(gated[:, 0, 0] - gated[:, 0, 1], [raised, lowered], atol=0.01)
