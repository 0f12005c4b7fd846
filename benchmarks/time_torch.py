"""The PyTorch side of the speed benchmark: channels last and, on a GPU, batched."""

import functools
from pathlib import Path

import numpy as np
import torch
from baselines import MODELS, compute_semantic_labels, results
from measuring import (
    CLASSES,
    SIZES,
    TRAINING,
    divide_by_images,
    get_gpu_batch_size,
    get_peak_gigabytes,
    get_task_sets,
    time_interleaved,
)
from PIL import Image

IS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if IS_GPU else "cpu"


def _build_model(model: str) -> tuple[torch.nn.Module, torch.Tensor]:
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    module = MODELS[model]().eval().to(DEVICE, memory_format=torch.channels_last)
    text = torch.nn.functional.normalize(torch.randn(CLASSES + 1, module.dim, device=DEVICE))
    return module, text


def _get_peak_memory() -> float:
    return torch.cuda.max_memory_allocated() / 1e9 if IS_GPU else get_peak_gigabytes()


def time_prediction(model: str, dtype: str, compiled: bool = False) -> dict:
    """From uint8 arrays to results on the host, with all weights and activations in `dtype`.

    On a GPU, transfers are asynchronous, to and from pinned memory.
    """
    (module, text), size, torch_dtype = _build_model(model), SIZES[model], getattr(torch, dtype)
    module, text = module.to(torch_dtype), text.to(torch_dtype)
    batch_size, batch_count = (get_gpu_batch_size(model), 4) if IS_GPU else (1, 1)
    image = Image.open(Path(__file__).parents[1] / "examples" / "cat.jpg").resize(size[::-1])
    pixels = torch.from_numpy(np.stack([np.asarray(image)] * batch_size))
    pixels = pixels.pin_memory() if IS_GPU else pixels
    labels = torch.empty((batch_size, *size), dtype=torch.uint8, pin_memory=IS_GPU)

    def propose(images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return module(((images.permute(0, 3, 1, 2) - 120.0) / 68).to(torch_dtype), text)

    compute_labels = functools.partial(compute_semantic_labels, size=size, kernel=module.kernel)
    if compiled:
        propose, compute_labels = torch.compile(propose), torch.compile(compute_labels)

    @torch.no_grad()
    def predict(tasks: list[str]) -> None:
        for _ in range(batch_count):
            proposals = propose(pixels.to(DEVICE, non_blocking=True))
            labels.copy_(compute_labels(*proposals), non_blocking=True)
            for masks, probabilities in zip(*proposals, strict=True) if tasks[1:] else ():
                results(masks, probabilities, size, tasks[1:], module.kernel)
        if IS_GPU:
            torch.cuda.synchronize()

    jobs = {name: functools.partial(predict, x) for name, x in get_task_sets(model).items()}
    timings = time_interleaved(jobs, min_rounds=2)
    return divide_by_images(timings, batch_size * batch_count, memory=_get_peak_memory())


def time_training(dtype: str) -> dict:
    """One step of FC-CLIP's decoder, with AdamW and, in bfloat16, autocast."""
    module, text = _build_model("fcclip_l")
    module.encoder.to(getattr(torch, dtype))
    side, batch_size, object_count = TRAINING.values()
    optimizer = torch.optim.AdamW(module.decoder.parameters(), 1e-4, fused=True)
    image = torch.randn(batch_size, 3, side, side, device=DEVICE, dtype=getattr(torch, dtype))
    ids = (torch.arange(side, device=DEVICE) * object_count // side).expand(side, side)
    labels = torch.arange(object_count, device=DEVICE)
    masks = (ids == labels[:, None, None]).float()

    def run_step() -> float:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=dtype == "bfloat16"):
            loss = module.compute_loss(image, text, [masks] * batch_size, [labels] * batch_size)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(module.decoder.parameters(), 0.01)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return divide_by_images(
        time_interleaved({"": run_step}, min_rounds=2), 1, memory=_get_peak_memory()
    )
