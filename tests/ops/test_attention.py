import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch_reference import sample_normal

from ovs_jax.core import device
from ovs_jax.ops import cudnn
from ovs_jax.ops.attention import attention


@pytest.mark.gpu
@pytest.mark.parametrize("bias_shape", [None, (7, 11), (2, 7, 11)])
@pytest.mark.parametrize(("target", "by_head"), [("cpu", False), ("cpu", True), ("cuda", False)])
def test_attention_and_gradient_equal_pytorch(target, by_head, bias_shape, monkeypatch):
    if by_head:
        monkeypatch.setattr("ovs_jax.ops.cpu.attention._MAX_UNFUSED_HEAD_LOGITS", 0)
    inputs = sample_normal(0, 7, 2, 8), sample_normal(1, 11, 2, 8), sample_normal(2, 11, 2, 8)
    bias = None if bias_shape is None else sample_normal(3, *bias_shape)
    tensors = [torch.tensor(x.swapaxes(0, 1), requires_grad=True) for x in inputs]
    mask = None if bias is None else torch.from_numpy(bias)
    expected = F.scaled_dot_product_attention(*tensors, mask)
    expected.square().sum().backward()

    @jax.jit
    def attend_with_gradient(*inputs):
        output, backward = jax.vjp(functools.partial(attention, bias=bias), *inputs)
        return output, backward(2 * output)[0]

    with device.target(target):
        assert ("scan" in str(attend_with_gradient.trace(*inputs).jaxpr)) == by_head
        actual, gradient = attend_with_gradient(*inputs)
    np.testing.assert_allclose(np.swapaxes(actual, 0, 1), expected.detach(), atol=1e-5)
    np.testing.assert_allclose(np.swapaxes(gradient, 0, 1), tensors[0].grad, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("bias_shape", [None, (), (2,)])
def test_cudnn_attention_and_gradient_equal_pytorch_under_vmap(bias_shape, monkeypatch):
    """Without a GPU, XLA's kernel replaces cuDNN's. The offset of 1 identifies its output."""
    calls, attend, is_gpu = [], jax.nn.dot_product_attention, jax.default_backend() == "gpu"

    def record_call(query, key, value, bias, implementation):
        calls.append((implementation, None if bias is None else bias.shape))
        implementation = implementation if is_gpu else None
        return attend(query, key, value, bias, implementation=implementation) + 1

    monkeypatch.setattr(jax.nn, "dot_product_attention", record_call)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *x, cuda, default: cuda(*x))
    query, key, value = (
        sample_normal(0, 130, 2, 16),
        sample_normal(1, 3, 139, 2, 16),
        sample_normal(2, 3, 139, 2, 16),
    )
    bias = None if bias_shape is None else sample_normal(3, 3, *bias_shape, 130, 139)
    leaves = [torch.tensor(x.swapaxes(-3, -2), requires_grad=True) for x in (query, key, value)]
    mask = None if bias is None else torch.from_numpy(bias).reshape(3, -1, 130, 139)
    expected = F.scaled_dot_product_attention(leaves[0].expand(3, -1, -1, -1), *leaves[1:], mask)
    expected.sum().backward()

    def attend_batch(value):
        attend_all = jax.vmap(lambda k, v, b: attention(query, k, v, "bfloat16", b))
        return attend_all(*jax.tree.map(jnp.asarray, (key, value, bias))).astype(jnp.float32)

    with device.target("cuda"):
        actual = jax.jit(attend_batch)(value)
        gradient = jax.jit(jax.grad(lambda x: attend_batch(x).sum()))(value)
    np.testing.assert_allclose(actual.swapaxes(1, 2), expected.detach() + 1, atol=0.035)
    np.testing.assert_allclose(gradient.swapaxes(1, 2), leaves[2].grad, atol=0.05)
    assert ("cudnn", None if bias is None else (3, *(bias_shape or [1]), 130, 144)) in calls


def test_cudnn_requires_cuda_bfloat16_and_large_inputs(monkeypatch):
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda query, *_, **__: query)
    x = np.zeros((128, 2, 16), jnp.bfloat16)
    with device.target("cpu"):
        assert not cudnn.is_supported(x, x)
    with device.target("cuda"):
        assert cudnn.is_supported(x, x) == device.has_native_bfloat16_gpus()
        assert not cudnn.is_supported(x[:127], x)
        assert not cudnn.is_supported(x.astype(np.float32), x.astype(np.float32))
        with cudnn.allow_cudnn(False):
            assert not cudnn.is_supported(x, x)
