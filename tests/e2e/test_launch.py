"""The launchers, with stubs for Python and for the cluster commands."""

import json
import os
import shlex
import signal
import subprocess
import sys

import pytest
from conftest import ROOT

SHELL_SYNTAX_ARGUMENT = "--config.sets=('a b', \"$(touch x)\", '50%', 'é')"
STUBS = {
    "python": f"""exec {sys.executable} -c '
import json, os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.2), print("saved"), sys.exit(143)))
os.write(1, (json.dumps(sys.argv[1:]) + "\\n").encode())
time.sleep(float(os.environ.get("SLEEP_SECONDS", 0)))' "$@"
""",
    "sbatch": """while [[ $1 == --* ]]; do shift; done
SLURM_JOB_ID=12345 SLURM_JOB_NODELIST='n[1-2]' SLURM_CPUS_ON_NODE=8 exec "$@"
""",
    "scontrol": "printf 'n1\\nn2\\n'",
    "srun": """while [[ $1 == --* ]]; do shift; done
for i in 0 1; do SLURM_NTASKS=2 SLURM_PROCID=$i "$@"; done
""",
    "gcloud": 'for i in 0 1; do bash -c "${8#--command=}"; done',
}
CLUSTER_FLAGS = {
    "local": ["--coordinator=127.0.0.1:29517", "--processes=2", "--process_id={}"],
    "slurm": ["--coordinator=n1:22345", "--processes=2", "--process_id={}"],
    "tpu_pod": ["--detect_cluster"],
}


@pytest.fixture
def launch(tmp_path):
    for name, script in STUBS.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHON": "python", "CHECKOUT": "."}
    variables |= {"PROCESSES": "2", "NODES": "2", "TPU_NAME": "pod", "ZONE": "here"}

    def start_launcher(name, *flags, workdir="my run", **overrides):
        command = [ROOT / "launch" / f"{name}.sh", *flags, "c.py", workdir, SHELL_SYNTAX_ARGUMENT]
        environment = os.environ | variables | overrides
        return subprocess.Popen(command, env=environment, cwd=tmp_path, stdout=subprocess.PIPE)

    return start_launcher


@pytest.mark.parametrize("name", CLUSTER_FLAGS)
def test_launcher_passes_cluster_flags_and_unexpanded_arguments(launch, tmp_path, name):
    dry_run_output = launch(name, "--dry-run").communicate()[0].decode()
    assert "ovs_jax.main" in dry_run_output
    assert not (tmp_path / "my run").exists()

    output = (process := launch(name)).communicate()[0]
    common_arguments = [
        *shlex.split("-u -m ovs_jax.main --config c.py --workdir 'my run'"),
        SHELL_SYNTAX_ARGUMENT,
    ]
    expected = [common_arguments + [flag.format(i) for flag in CLUSTER_FLAGS[name]] for i in (0, 1)]
    assert (process.returncode, sorted(map(json.loads, output.splitlines()))) == (0, expected)
    assert not (tmp_path / "x").exists()


@pytest.mark.parametrize("name", CLUSTER_FLAGS)
def test_launcher_rejects_url_before_creating_directories(launch, tmp_path, capfd, name):
    output = (process := launch(name, workdir="gs://bucket/run")).communicate()[0]
    assert (process.returncode, output, (tmp_path / "gs:").exists()) == (1, b"", False)
    assert "gcsfuse" in capfd.readouterr().err


def test_tpu_launcher_expands_tilde_on_worker(launch, tmp_path):
    (home := tmp_path / "worker" / "my env").mkdir(parents=True)
    (tmp_path / "python").rename(home / "python")
    script = f"#!/usr/bin/env bash\nHOME={home.parent}\nexport HOME\n{STUBS['gcloud']}\n"
    (tmp_path / "gcloud").write_text(script)
    process = launch("tpu_pod", workdir="~/run", PYTHON="~/my env/python", CHECKOUT="~")
    arguments = json.loads(process.communicate()[0].splitlines()[0])
    assert arguments[arguments.index("--workdir") + 1] == str(home.parent / "run")


@pytest.mark.parametrize("process_count", [1, 2])
def test_local_launcher_forwards_sigterm_and_waits(launch, tmp_path, process_count):
    process = launch("local", PROCESSES=str(process_count), SLEEP_SECONDS="60")
    for _ in range(process_count):
        process.stdout.readline()
    process.send_signal(signal.SIGTERM)
    process.communicate()
    assert process.returncode == 143
    assert (tmp_path / "my run/log.txt").read_text().count("saved") == process_count
