"""Eight devices and two processes give the same results as one device."""

import dataclasses

import jax
import jobs
import numpy as np
import pytest
import tiny
from flax import serialization

import ovs_jax
from ovs_jax import UserError
from ovs_jax.data.opening import open_dataset
from ovs_jax.metrics.scorer import Scorer

# The second of two processes gets all the portrait images, and one image fewer.
SIZES = (72, 96), (100, 70), (90, 120), (64, 48)
IMAGE_COUNT = 13


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tiny.write_split(tmp_path_factory.mktemp("mixed") / "val", "day", IMAGE_COUNT, 5, SIZES)


@pytest.fixture(scope="module")
def reference(fixture_directory, domains, data, tmp_path_factory):
    """The results of one device."""
    directory = tmp_path_factory.mktemp("reference")
    results = jobs.compute_results(jobs.load_model(fixture_directory), data, directory)
    return results | {"losses": jobs.read_logged_losses(directory / "run" / "training")}


def read_and_check_results(directory, reference, process_id=0):
    results = serialization.msgpack_restore((directory / f"{process_id}.msgpack").read_bytes())
    scores, structure = jax.tree.flatten(results["scores"])
    expected_scores, expected_structure = jax.tree.flatten(reference["scores"])
    assert structure == expected_structure
    np.testing.assert_allclose(scores, expected_scores, atol=0.01)
    assert results["scores"]["images"] == IMAGE_COUNT
    assert results["scores"]["ap"] > 10
    assert results["predictions"] == reference["predictions"]
    assert len(results["predictions"][1]) >= IMAGE_COUNT
    assert results["single_image_miou"] == pytest.approx(reference["single_image_miou"], abs=0.01)
    for key in ("densities", "source"):
        for modality in ("image", "text"):
            for name in ("mean", "variances", "floor"):
                actual, expected = (x[key][modality][name] for x in (results, reference))
                np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-6)
    scale = np.abs(reference["projection"]).max()
    np.testing.assert_allclose(results["projection"], reference["projection"], atol=2e-3 * scale)
    np.testing.assert_allclose(results["validation_miou"], reference["validation_miou"], atol=0.1)
    assert list(reference["losses"]) == [1, 2, 3, 4, 5, 6]
    losses = jobs.read_logged_losses(directory / "run" / "training")
    assert losses == pytest.approx(reference["losses"], rel=1e-3)
    return results


def test_eight_devices_match_one_device(fixture_directory, data, reference, tmp_path):
    arguments = jobs.write_results, fixture_directory, data, tmp_path
    jobs.wait_for_job(jobs.start_job(*arguments, device_count=8))
    results = read_and_check_results(tmp_path, reference)
    assert results["device_count"] == 8
    replicated_collectives, replicated_bytes = results["replicated"]
    sharded_collectives, sharded_bytes = results["sharded"]
    assert (replicated_collectives, sharded_collectives) == ([], ["all-gather"])
    assert sharded_bytes < 0.3 * replicated_bytes


def test_two_processes_with_memory_options_match_one_device(
    fixture_directory, data, reference, tmp_path
):
    arguments = jobs.write_results, fixture_directory, data, tmp_path
    options = {"device_count": 2, "PORT": jobs.find_free_port()}
    for process in [jobs.start_job(*arguments, PROCESS_ID=i, **options) for i in (0, 1)]:
        jobs.wait_for_job(process)
    first, second = (read_and_check_results(tmp_path, reference, i) for i in (0, 1))
    assert first["device_count"] == 4
    assert first["scores"] == second["scores"]
    assert first["images_read"] == reference["images_read"][::2]
    assert second["images_read"] == reference["images_read"][1::2]


def test_merged_metric_states_are_independent_of_partition(base, data):
    dataset, rng = open_dataset(data), np.random.default_rng(0)
    scorer_inputs = []
    for index, sample in enumerate(dataset):
        results = [base.segment(sample.image, dataset.vocabulary, task=x) for x in jobs.TASKS]
        for result in results:  # Tied scores make AP depend on the order.
            tied = [dataclasses.replace(x, score=round(x.score, 1)) for x in result.segments]
            result.segments[:] = tied
        scorer_inputs.append((results, rng.random(1, np.float32), sample, index))

    def compute_scores(partition):
        total = Scorer(dataset, jobs.TASKS, ["a"])
        for indices in partition:
            scorer = Scorer(dataset, jobs.TASKS, ["a"])
            for index in indices:
                scorer.add(*scorer_inputs[index])
            serialized = serialization.msgpack_serialize(scorer.metric_state)
            total.merge_state(serialization.msgpack_restore(serialized))
        return total.compute_scores()

    expected = compute_scores([range(IMAGE_COUNT)])
    for _ in range(3):
        assert compute_scores(np.split(rng.permutation(IMAGE_COUNT), [0, 4, 5])) == expected


def test_load_rejects_negative_micro_batch(fixture_directory):
    with pytest.raises(UserError, match="micro_batch"):
        ovs_jax.load("tiny", micro_batch=-1)
