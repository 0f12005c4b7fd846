"""Random inputs, and PyTorch functions as an independent reference."""

import numpy as np
import torch
import torch.nn.functional as F


def sample_normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def apply_channels_last(function, x, *arguments, **options):
    """Applies a PyTorch function of [batch, channels, rows, cols] to [rows, cols, channels]."""
    batch = torch.from_numpy(x).permute(2, 0, 1)[None]
    return function(batch, *arguments, **options)[0].permute(1, 2, 0)


def interpolate(maps, size, mode="bilinear"):
    return F.interpolate(torch.from_numpy(maps)[None], size, mode=mode)[0].numpy()


def create_smooth_maps(count, seed):
    return interpolate(sample_normal(seed, count, 4, 5), (24, 40), "bicubic")
