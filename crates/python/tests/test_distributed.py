"""Two ranks on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

import tightfit

TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}


@pytest.fixture
def job(fixtures, tmp_path):
    """Rows of very different lengths, and an epoch whose last update has a row for one rank only."""
    rows = [{"prompt": f"Count to {n}.", "completion": " ".join(map(str, range(n * n % 23 + 1)))} for n in range(11)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = {"batch_size": 5, "micro_batch": 1, "lr": 0.01, "dropout": 0.1, "schedule": "constant", "warmup_steps": 0}
    return {"model": str(fixtures / "llama"), "data": str(tmp_path / "rows.jsonl"), **options}


def flags(**options):
    return [f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in options.items()]


def start(arguments):
    """A process for each rank's arguments, as on separate machines. torchrun would itself end those that are left."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": "2", **LOOPBACK}
    command, pipes = [sys.executable, "-m", "tightfit", "train", "--threads=1", "--json"], subprocess.PIPE
    return [
        subprocess.Popen(
            command + own, env=os.environ | place | {"RANK": str(rank)}, stdout=pipes, stderr=pipes, text=True
        )
        for rank, own in enumerate(arguments)
    ]


def finish(ranks):
    try:
        return [(*process.communicate(timeout=120), process.returncode) for process in ranks]
    finally:
        for process in ranks:
            process.kill()


def test_two_torchrun_ranks_give_one_processs_losses(job, tmp_path):
    # Coarser rounding, of the moments or of the products, would magnify the differences in the order of the sums.
    job |= {"optimizer": "adamw32", "precision": "f32", "steps": 12, "eval_data": job["data"], "eval_every": 5}
    jobs = [job, job | {"method": "full", "dropout": None, "lr": 1e-3}]
    script = f"""
import json, tightfit
for number, job in enumerate({jobs!r}):
    if result := tightfit.train(**job, out=f"shared-{{number}}"):
        print(json.dumps(result))
"""
    (tmp_path / "script.py").write_text(script)
    output = subprocess.check_output([*TORCHRUN, "script.py"], cwd=tmp_path, env=os.environ | LOOPBACK, timeout=300)
    for number, (options, shared) in enumerate(zip(jobs, map(json.loads, output.splitlines()), strict=True)):
        alone = tightfit.train(**options, out=tmp_path / f"alone-{number}")
        ours, theirs = (np.array([*run["losses"], run["eval_loss_after"]]) for run in (shared, alone))
        print(f"the largest difference of a loss is {abs(ours - theirs).max():.1e}")
        assert abs(ours - theirs).max() < 1e-4 and shared["train_tokens"] == alone["train_tokens"]
        assert shared["peak_rss_bytes"] <= shared["planned_peak_bytes"]


def test_two_ranks_on_gpus_give_one_processs_losses(job, tmp_path, gpu):
    job |= {"optimizer": "adamw32", "steps": 4, "device": "gpu"}
    (output, _, code), (*_, other_code) = finish(start([flags(**job, out=tmp_path / "shared")] * 2))
    assert (code, other_code) == (0, 0)
    shared, alone = json.loads(output), tightfit.train(**job, out=tmp_path / "alone")
    assert shared["device"] == gpu["name"] and shared["losses"] == pytest.approx(alone["losses"], abs=1e-4)


def test_when_a_rank_dies_the_other_fails_and_the_run_resumes(job, tmp_path):
    def arguments(out, steps):
        # Rank 1 has a folder of its own, as it would on another machine.
        return [flags(**job, out=tmp_path / name, steps=steps, save_every=2, resume=True) for name in (out, "never")]

    for victim, stop in [(1, signal.SIGKILL), (0, signal.SIGKILL), (1, signal.SIGTERM)]:
        ranks = start(arguments("broken", 10**6))
        steps = (line for line in ranks[0].stderr if line.startswith("step "))
        next(steps), next(steps)
        ranks[victim].send_signal(stop)
        _, message, code = finish(ranks)[1 - victim]
        assert code == 1 and ("other processes" if stop == signal.SIGKILL else "stopped after step") in message

    done = len((tmp_path / "broken/metrics.jsonl").read_text().splitlines())
    resumed, whole = (finish(start(arguments(out, done + 3))) for out in ("broken", "whole"))
    assert json.loads(resumed[0][0])["resumed_after_step"] == done and resumed[1] == ("", "", 0) == whole[1]
    for name in ("adapter_model.safetensors", "metrics.jsonl", "checkpoint.tightfit"):
        assert (tmp_path / "broken" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
    assert not (tmp_path / "never").exists()


def test_ranks_with_different_runs_are_refused_by_name(job, tmp_path):
    first, second = finish(start([flags(**job, out=tmp_path / "out", seed=seed) for seed in (0, 1)]))
    assert (first[2], second[2]) == (1, 1) and "--seed was 0, and is now 1" in second[1]
