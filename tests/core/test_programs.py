"""The caches of compiled programs and of traces."""

import functools

import jax
import numpy as np
import pytest

from ovs_jax.core import device, programs
from ovs_jax.core.programs import cache_trace
from ovs_jax.models.interface import Options
from ovs_jax.models.layers import TransformerConfig, gelu_erf, gelu_tanh
from ovs_jax.models.presets import PRESETS, Preset


def test_cache_trace_traces_once_per_settings_and_shapes(tmp_path, monkeypatch):
    monkeypatch.setenv("OVS_CACHE", str(tmp_path))
    traces = []

    def run_program(factor, size):
        def function(x):
            traces.append((factor, size))
            return x["a"] * factor

        return jax.jit(cache_trace(function, factor))({"a": np.ones(size)}).tolist()

    assert [run_program(2, 1), run_program(2, 1), run_program(3, 1), run_program(2, 2)] == [
        [2],
        [2],
        [3],
        [2, 2],
    ]
    assert traces == [(2, 1), (3, 1), (2, 2)]
    for path in (tmp_path / "programs").iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    assert (run_program(3, 1), len(traces)) == ([3], 4)


def test_program_cache_evicts_least_recently_used_program(monkeypatch):
    monkeypatch.setattr(programs, "_MAX_PROGRAM_COUNT", 2)
    factors = []
    cache = programs.ProgramCache(lambda factor: factors.append(factor) or create_scaler(factor))
    for factor in 1, 2, 1, 3, 1, 2:
        cache.get_program((factor,), np.ones(1))
    assert factors == [1, 2, 3, 2]


def create_scaler(factor):
    return lambda x: x * factor


@pytest.mark.parametrize(
    ("activations", "trace_count"),
    [
        ([lambda x: x * 2, lambda x: x * 3], 0),
        ([create_scaler(2), create_scaler(3)], 0),
        ([functools.partial(create_scaler(2)), functools.partial(create_scaler(3))], 0),
        ([jax.jit(create_scaler(2)), jax.jit(create_scaler(3))], 0),
        ([gelu_erf, gelu_tanh], 2),
    ],
)
def test_configs_with_different_functions_do_not_share_a_trace(
    tmp_path, monkeypatch, activations, trace_count
):
    monkeypatch.setenv("OVS_CACHE", str(tmp_path))
    x = np.float32([-2, 3])
    for activation in activations:
        config = TransformerConfig(8, 1, 1, 8, activation=activation)
        program = cache_trace(lambda x, config=config: config.activation(x), config)
        np.testing.assert_allclose(jax.jit(program)(x), activation(x), atol=1e-6)
    assert len(list(tmp_path.glob("programs/*"))) == (trace_count if device.is_cpu() else 0)


@pytest.mark.parametrize(
    "name", ["siglip_v1", "fcclip_l", "san_b16", "san_l14", "xdecoder_t", "xdecoder_l"]
)
def test_traces_of_shipped_presets_are_stored(name):
    preset, options = PRESETS[name], Options()
    family = (
        preset.build(options)
        if isinstance(preset, Preset)
        else preset.family(preset.config, options)
    )
    with device.target("cpu"):
        assert cache_trace(abs, (type(family), family.config, options, family.rules)) is not abs
