"""Random augmentations of a training sample."""

import dataclasses
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageEnhance

from ovs_jax.core.types import ndarray
from ovs_jax.data.sample import IGNORE, Sample
from ovs_jax.ops.resize import compute_nearest_indices

_PADDING_GREY = 128


def _transform_sample(
    sample: Sample, image: ndarray, transform: Callable[[ndarray, int], ndarray]
) -> Sample:
    """`transform` takes a label map and the fill value for pixels outside it."""
    segments = None if sample.segments is None else transform(sample.segments, 0)
    return Sample(
        image, transform(sample.labels, IGNORE), segments, sample.crowd, sample.unlabelled
    )


def jitter_colours(sample: Sample, rng: np.random.Generator) -> Sample:
    """Scales brightness, contrast and saturation by random factors in [0.8, 1.2]."""
    image = Image.fromarray(sample.image)
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        image = enhancer(image).enhance(rng.uniform(0.8, 1.2))
    return dataclasses.replace(sample, image=np.asarray(image))


def augment_random_crop(
    sample: Sample, rng: np.random.Generator, *, mirror: bool, zoom: float
) -> Sample:
    """Crops at the same aspect ratio, magnifying by up to `zoom`, and jitters the colours."""
    size = np.array(sample.labels.shape)
    height, width = np.ceil(size / zoom ** rng.uniform()).astype(int)
    top, left = rng.integers(size - (height, width) + 1)
    crop, flip = np.s_[top : top + height, left : left + width], np.s_[:, :: -1 if mirror else 1]
    cropped = _transform_sample(sample, sample.image[crop][flip], lambda x, _: x[crop][flip])
    return jitter_colours(cropped, rng)


def augment_scale_jitter(
    sample: Sample, rng: np.random.Generator, *, scale: float, side: int
) -> Sample:
    """Rescales, flips with probability 0.5, and crops or pads to `side`. Padding is `IGNORE`."""
    size = np.array(sample.labels.shape)
    scaled_size = np.maximum(np.round(size * scale), 1).astype(int)
    crop_size = np.minimum(scaled_size, side)
    start = rng.integers(scaled_size - crop_size + 1)
    flip, padding = np.s_[:, :: rng.choice([-1, 1])], [(0, side - n) for n in crop_size]
    indices = np.ix_(
        *(
            compute_nearest_indices(size[i], scaled_size[i])[start[i] :][: crop_size[i]]
            for i in range(2)
        )
    )
    (top, left), (bottom, right) = (
        start * size / scaled_size,
        (start + crop_size) * size / scaled_size,
    )
    image = Image.fromarray(sample.image).resize(
        (crop_size[1], crop_size[0]), Image.Resampling.BILINEAR, (left, top, right, bottom)
    )
    return _transform_sample(
        sample,
        np.pad(np.asarray(image)[flip], [*padding, (0, 0)], constant_values=_PADDING_GREY),
        lambda x, fill_value: np.pad(x[indices][flip], padding, constant_values=fill_value),
    )
