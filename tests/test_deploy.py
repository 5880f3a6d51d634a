"""The files in deploy/: real torchrun and training, with stand-ins for SLURM and the kubelet."""

import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from tests.commands import ROOT, Command, gin_flags, metrics

SCRIPT = ROOT / "deploy/train.sbatch"
# Command starts Python; this makes it any other program.
EXEC = ("-c", "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])")
# Stands in for torchrun: notes its arguments, saves slowly on SIGUSR1, and ends when it is told.
IDLE = """
trap 'touch saving' USR1
printf '%s\\0' "$@" >part && mv part arguments
until [[ -s status ]]; do sleep 0.05; done
exit "$(<status)"
"""
SCONTROL = """
case "$1 $2" in
    "show hostnames") tr , '\\n' <<<"$3" ;;
    "show job") echo "   PreemptEligibleTime=2030-01-01T00:00:00 PreemptTime=${PREEMPTED:-None}" ;;
    *) echo "$@" >asked ;;
esac
"""


def install(name, body):
    Path("bin", name).write_text(f"#!/usr/bin/env bash\n{body}\n")
    Path("bin", name).chmod(0o755)


def free_port(candidates):
    for port in candidates:
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
            return probe.getsockname()[1]
    raise AssertionError("no port is free")


@pytest.fixture(autouse=True)
def _one_node(_isolated, monkeypatch):
    """A job on one node, whose srun becomes its task, and whose scontrol notes a requeue."""
    Path("bin").mkdir()
    install("srun", 'while [[ $1 == --* ]]; do shift; done; SLURM_NODEID=0 exec "$@"')
    install("scontrol", SCONTROL)
    python = shlex.quote(sys.executable)
    install("torchrun", f'GLOO_SOCKET_IFNAME=lo exec {python} -m torch.distributed.run "$@"')
    for name in list(os.environ):
        if name.startswith("SLURM_") or name in ("WORKERS_PER_NODE", "MAX_REQUEUES"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", str(Path("bin").resolve()), prepend=os.pathsep)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("SLURM_JOB_ID", str(free_port(range(20001, 30000)) - 20000))
    monkeypatch.setenv("SLURM_JOB_NODELIST", "127.0.0.1")
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "1")


def warning_signal():
    name = re.search(r"^#SBATCH --signal=B:(\w+)@", SCRIPT.read_text(), re.MULTILINE)[1]
    return signal.Signals[f"SIG{name}"]


def test_slurm_job_saves_before_its_time_limit_and_requeues():
    folder = Path("""a "run's" $$ folder *""")
    flags = gin_flags("ac_cartpole.gin", "TrainerConfig.num_env_steps = 1e9")
    with Command(*EXEC, "bash", SCRIPT, *flags, "--root_dir", folder) as job:
        job.wait_for_training()
        assert not list(folder.glob("checkpoints/*"))
        job.process.send_signal(warning_signal())
        assert job.finish() == 0, job.output
    assert list(folder.glob("checkpoints/*")), job.output
    assert Path("asked").read_text() == f"requeue {os.environ['SLURM_JOB_ID']}\n"


@pytest.mark.parametrize(
    ("warned", "terminated", "restarts", "status", "requeues"),
    [
        pytest.param(True, False, 99, 1, True, id="time limit"),
        pytest.param(False, False, 0, 0, False, id="finished"),
        pytest.param(False, False, 0, 1, False, id="bad input or failure"),
        pytest.param(True, False, 0, 0, False, id="finished after the warning"),
        pytest.param(False, True, 0, 1, False, id="scancel or preemption"),
        pytest.param(True, True, 0, 1, False, id="scancel after the warning"),
        pytest.param(True, False, 100, 1, False, id="requeued too often"),
    ],
)
def test_slurm_job_outlives_its_step_and_requeues_only_for_time(
    monkeypatch, warned, terminated, restarts, status, requeues
):
    install("torchrun", IDLE)
    monkeypatch.setenv("SLURM_RESTART_COUNT", str(restarts))
    with Command(*EXEC, "bash", SCRIPT) as job:
        job.wait_until(Path("arguments").exists, 20)
        if warned:
            job.process.send_signal(warning_signal())
            job.wait_until(Path("saving").exists, 20)
        if terminated:
            job.process.terminate()
        with pytest.raises(subprocess.TimeoutExpired):
            job.process.wait(0.3)
        assert not Path("asked").exists()
        Path("status").write_text(str(status))
        assert job.finish() == (0 if requeues else status), job.output
    assert Path("asked").exists() == requeues


def test_slurm_job_requeues_when_preemption_stops_only_its_step(monkeypatch):
    install("torchrun", "exit 1")
    monkeypatch.setenv("PREEMPTED", "2030-01-01T01:00:00")
    subprocess.run(["bash", SCRIPT], check=True, timeout=20)
    assert Path("asked").read_text().startswith("requeue")


@pytest.mark.parametrize(
    ("variables", "workers"),
    [
        ({}, 8),
        ({"SLURM_GPUS_ON_NODE": 2}, 2),
        ({"SLURM_GPUS_ON_NODE": 2, "WORKERS_PER_NODE": 3}, 3),
    ],
)
def test_slurm_job_describes_its_nodes_to_torchrun(monkeypatch, variables, workers):
    install("torchrun", IDLE)
    Path("status").write_text("0")
    job = {"JOB_ID": 123456, "JOB_NODELIST": "a,b", "JOB_NUM_NODES": 2, "CPUS_PER_TASK": 8}
    for name, value in ({f"SLURM_{k}": v for k, v in job.items()} | variables).items():
        monkeypatch.setenv(name, str(value))
    subprocess.run(["bash", SCRIPT], check=True, timeout=20)
    assert {
        *("--nnodes=2", "--node-rank=0", f"--nproc-per-node={workers}", "--master-addr=a"),
        *("--master-port=23456", "--root_dir=runs/slurm-123456"),
    } <= set(Path("arguments").read_text().split("\0"))


def manifest():
    objects = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
    return {item["kind"]: item for item in objects}


def options(words):
    return dict(word.split("=", 1) for word in words if "=" in word)


def test_kubernetes_objects_fit_together():
    claim, service, job = (manifest()[kind] for kind in ("PersistentVolumeClaim", "Service", "Job"))
    template = job["spec"]["template"]
    pod = template["spec"]
    (container,) = pod["containers"]
    given = options(container["command"] + container["args"])

    assert job["spec"]["completionMode"] == "Indexed"
    assert job["spec"]["completions"] == job["spec"]["parallelism"] == int(given["--nnodes"])
    assert service["spec"]["clusterIP"] == "None"
    assert service["spec"]["selector"].items() <= template["metadata"]["labels"].items()
    assert pod["subdomain"] == service["metadata"]["name"]
    assert given["--master-addr"] == f"{job['metadata']['name']}-0.{pod['subdomain']}"

    assert claim["spec"]["accessModes"] == ["ReadWriteMany"]
    source = {"claimName": claim["metadata"]["name"]}
    (volume,) = (v for v in pod["volumes"] if v.get("persistentVolumeClaim") == source)
    (mount,) = (m for m in container["volumeMounts"] if m["name"] == volume["name"])
    assert Path(given["--root_dir"]).is_relative_to(mount["mountPath"])

    env = {variable["name"]: variable.get("value") for variable in container["env"]}
    assert int(env["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"]) < pod["terminationGracePeriodSeconds"]
    assert f"\nUSER {pod['securityContext']['runAsUser']}:" in dockerfile()


def test_kubernetes_pods_train_one_run_and_save_it_when_one_is_evicted():
    spec = manifest()["Job"]["spec"]
    (container,) = spec["template"]["spec"]["containers"]
    (index,) = (v["name"] for v in container["env"] if "job-completion-index" in str(v))
    local = {
        "--nproc-per-node": 1,
        "--master-addr": "127.0.0.1",
        "--master-port": free_port([0]),
        "--gin_file": "ac_cartpole.gin",
        "--root_dir": "run",
    }
    words = container["command"] + container["args"]
    words = [f"{k}={local[k]}" if (k := word.split("=")[0]) in local else word for word in words]
    words += ["--gin_param=TrainerConfig.num_env_steps=1e9"]
    with ExitStack() as stack:
        pods = [
            stack.enter_context(Command(*EXEC, *(w.replace(f"$({index})", str(i)) for w in words)))
            for i in range(spec["completions"])
        ]
        pods[0].wait_for_training()
        pods[-1].process.terminate()
        assert all(pod.finish() != 0 for pod in pods)  # or the Job would not replace them
    assert f"with {len(pods)} workers" in pods[0].output
    assert list(Path("run").glob("checkpoints/*")), pods[0].output
    assert metrics("run")


def dockerfile():
    return (ROOT / "deploy/Dockerfile").read_text()


def test_image_copies_what_exists_and_is_not_ignored():
    copies = re.findall(r"^COPY (.+) \S+$", dockerfile(), re.MULTILINE)
    sources = {name for line in copies for name in line.split()}
    ignore = (ROOT / ".dockerignore").read_text().splitlines()
    assert sources == {line[1:] for line in ignore if line.startswith("!")}
    assert all((ROOT / name).exists() for name in sources)
    entrypoint = json.loads(re.search(r"^ENTRYPOINT (.+)", dockerfile(), re.MULTILINE)[1])
    (container,) = manifest()["Job"]["spec"]["template"]["spec"]["containers"]
    assert entrypoint == container["command"][:1]
