"""Times the models against PyTorch, on a CPU or a GPU, with seeded weights and no downloads.

python benchmarks/speed.py [--models NAME...] [--parts PART...] [--compile] [--json FILE]

docs/speed.md defines each measurement. Each case runs in its own process. On a CPU they run
one after another. On a GPU they all compile at once, and are then timed one at a time.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import tempfile
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

from measuring import SIZES, start_warm_up

from ovs_jax.experiments.markdown import format_table

GPU_MODELS = "fcclip_l", "san_b16", "siglip"
_GPU_PROCESSES = 64

type Timings = dict[str, dict[str, float]]
"""By row: `seconds` per image or step and, where known, `first` seconds and `memory` in GB."""


def _call_function(module: str, name: str, *arguments: object, **options: object) -> dict:
    start_warm_up()
    return getattr(importlib.import_module(f"time_{module}"), name)(*arguments, **options)


def run_case(*arguments: object, **options: object) -> dict:
    """Runs a function of `time_ours` or `time_torch` in a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_call_function, *arguments, **options).result()


def list_cases(part: str, model: str, arguments: argparse.Namespace) -> dict[str, tuple]:
    """Returns the `run_case` arguments of one table, by the prefix of their rows' names."""
    dtype, is_gpu = arguments.dtype, arguments.is_gpu
    if part == "pytorch":
        cases = {"ovs_jax": ("ours", "time_prediction", model)}
        for name in dict.fromkeys([dtype, *["bfloat16"] * arguments.bfloat16]):
            if not is_gpu or not arguments.compile:
                cases[f"PyTorch, {name}"] = "torch", "time_prediction", model, name
        if arguments.compile:
            cases[f"PyTorch, {dtype}, compiled"] = "torch", "time_prediction", model, dtype, True
        return cases
    if part == "training":
        jax_case, torch_case = ("ours", "time_training"), ("torch", "time_training", dtype)
        return {"ovs_jax": jax_case, f"PyTorch, {dtype}": torch_case} if model == "fcclip_l" else {}
    if part == "host":
        return {"": ("ours", "time_host", model)} if model == arguments.models[-1] else {}
    if is_gpu and part == "commands" and model != arguments.models[-1]:
        return {}  # A cold start cannot overlap with anything.
    if is_gpu and part == "domains" and model != arguments.models[0]:
        return {}
    return {"": ("ours", f"time_{part}", model)}


def print_table(title: str, timings: Timings) -> None:
    rows = {}
    for name, x in timings.items():
        ratio = x["seconds"] / next(iter(timings.values()))["seconds"]
        values = 1e3 * x["seconds"], 1 / x["seconds"], ratio, x.get("first"), x.get("memory")
        rows[name] = ["" if value is None else f"{value:.4g}" for value in values]
    columns = ["ms", "Per second", "Ratio", "First call, s", "Peak GB"]
    print(f"\n{title}\n\n{format_table('', columns, rows)}", flush=True)


def parse_arguments() -> argparse.Namespace:
    parts = "pytorch", "interfaces", "domains", "inputs", "training", "host", "commands"
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=SIZES, help=f"by default all; on a GPU {GPU_MODELS}")
    add("--parts", nargs="+", choices=parts, default=parts)
    add("--compile", action="store_true", help="also torch.compile; on a GPU, only that")
    add("--bfloat16", action="store_true", help="PyTorch in bfloat16 even where that is emulated")
    add("--workdir", type=Path, help="keeps the 13 GB of seeded files for another run")
    add("--json", type=Path, help="also write the timings to this file")
    return parser.parse_args()


def run_benchmark(arguments: argparse.Namespace) -> None:
    peak = run_case("ours", "measure_peak_gflops")
    print("{device}: {gflops:.0f} GFLOP/s in {dtype}".format(**peak), flush=True)
    arguments.dtype, arguments.is_gpu = peak["dtype"], peak["platform"] != "cpu"
    arguments.models = arguments.models or list(GPU_MODELS if arguments.is_gpu else SIZES)
    results: dict[str, dict] = {"ceiling": peak}
    with ThreadPoolExecutor(_GPU_PROCESSES if arguments.is_gpu else 1) as pool:
        list(pool.map(lambda model: run_case("ours", "write_files", model), arguments.models))
        tables: dict[str, dict[str, Future]] = {
            f"{model}, {part}": {k: pool.submit(run_case, *case) for k, case in cases.items()}
            for part in arguments.parts
            for model in arguments.models
            if (cases := list_cases(part, model, arguments))
        }
        for title, futures in tables.items():
            timings = results[title] = {}
            for prefix, future in futures.items():
                if error := future.exception():  # The remaining cases still run.
                    print(f"\n{title}, {prefix} failed: {error.__cause__ or error!r}")
                    continue
                timings |= {
                    ", ".join(filter(None, (prefix, k))): x for k, x in future.result().items()
                }
            print_table(title, timings)
            if arguments.json:
                arguments.json.write_text(json.dumps(results, indent=1))
    if any(future.exception() for futures in tables.values() for future in futures.values()):
        raise SystemExit("Some cases failed.")


def main() -> None:
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory(dir=".") as temporary_directory:
        directory = (arguments.workdir or Path(temporary_directory)).resolve()
        (directory / "models").mkdir(parents=True, exist_ok=True)
        os.environ.update(
            OVS_CACHE=str(directory / "cache"),
            OVS_MODELS=str(directory / "models"),
            HF_HUB_OFFLINE="1",
            HF_HUB_DISABLE_PROGRESS_BARS="1",
            TRANSFORMERS_VERBOSITY="error",
            XLA_PYTHON_CLIENT_PREALLOCATE="false",
        )
        run_benchmark(arguments)


if __name__ == "__main__":
    main()
