"""Predictions for several decoder mixtures in one pass."""

import gc
import weakref

import numpy as np
from postprocessing_support import predict

from ovs_jax import Segmenter
from ovs_jax.data.opening import open_dataset
from ovs_jax.inference.shared_mixtures import ProposalEnsemble, predict_mixtures


def test_predict_each_shares_predictions_of_equal_weights(model_with_domains, fixture_directory):
    engine, dataset = model_with_domains.engine, open_dataset(fixture_directory / "night" / "val")
    encoded = engine.encode([engine.family.prepare(dataset[0].image)], 1)
    query = engine.encode_vocabulary(dataset.vocabulary, exhaustive=True)

    def create_fixed_mixture(**weights):
        router = Segmenter(
            engine, model_with_domains.base, list(model_with_domains.domains.values()), weights
        ).mixture.router
        return model_with_domains.mixture._replace(router=router)

    mixtures = [
        model_with_domains.mixture,
        create_fixed_mixture(night=1),
        create_fixed_mixture(night=0.5, snow=0.25),
        create_fixed_mixture(),
    ]
    batch, outputs = engine.stack_batch(encoded, 1), {}
    for prediction, weights in predict_mixtures(
        engine, [*mixtures, ProposalEnsemble(mixtures[1::2])], batch, query
    ):
        outputs |= {index: (prediction, rows) for index, rows in weights.items()}
    assert outputs[0][0] is outputs[1][0]
    for index, mixture in enumerate(mixtures):
        [(expected, expected_weights)] = predict(engine, mixture, encoded, query)
        prediction, weights = outputs[index]
        np.testing.assert_allclose(weights[0], expected_weights)
        np.testing.assert_allclose(prediction.probabilities[0], expected.probabilities, atol=1e-3)
    concatenated = np.concatenate([outputs[i][0].probabilities for i in (1, 3)], axis=1)
    np.testing.assert_array_equal(outputs[4][0].probabilities, concatenated)
    np.testing.assert_allclose(outputs[4][0].assignment_weights.sum(axis=1), 1, rtol=1e-4)

    gc.disable()  # Masks are too few to trigger a collection, so they must not be in a cycle.
    try:
        masks = weakref.ref([*predict_mixtures(engine, mixtures, batch, query)][-1][0].mask_logits)
        assert masks() is None
    finally:
        gc.enable()
