"""The commands as functions. These tests run in an environment that lacks PyTorch."""

import fcntl
import inspect
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import tightfit


def test_a_plan_with_no_model_lists_those_that_fit():
    models = tightfit.plan(budget="2GB", method="qlora")["models"]
    assert models[0]["params"] > models[-1]["params"]
    alone = tightfit.plan(models[0]["model"], budget="2GB", method="qlora")
    assert alone["command"] == models[0]["command"]
    assert alone["command"].endswith("--method qlora --budget 2GB")
    assert alone["tokens_per_second"] > 0 and alone["disk_bytes"] > 0


def test_a_plan_comes_back_whether_or_not_it_fits():
    options = {"method": "qlora", "targets": ["q_proj", "v_proj"], "rank_pattern": {"v_proj": 8}, "rslora": False}
    plan = tightfit.plan("Llama-3.1-8B", budget="64GB", **options)
    assert (plan["verdict"], plan["trainable_params"]) == ("fits", 32 * (16 * 8192 + 8 * 5120))
    assert tightfit.plan("Llama-3.1-8B", budget=10**6)["verdict"] == "wont_fit"


def test_a_bool_sets_a_flag_or_its_negative_or_is_refused():
    def peak(**options):
        plan = tightfit.plan("Llama-3.1-8B", method="qlora", budget="64GB", **options)
        # That part is measured, and so varies.
        return plan["peak_bytes"] - plan["components"]["process"]

    assert peak(double_quant=False) == peak(no_double_quant=True) > peak(double_quant=True) == peak()
    assert peak(streaming=True) == peak(streaming="on") < peak(streaming=False, checkpointing=False) == peak()
    with pytest.raises(tightfit.UsageError, match="`checkpoiting` is not an option. Did you mean `checkpointing`"):
        peak(checkpoiting=False)


def test_a_bool_overrides_a_config_file(fixtures, tmp_path):
    def train(out, **options):
        return tightfit.train(fixtures / "llama", fixtures / "chats.jsonl", tmp_path / out, steps=3, **options)[
            "losses"
        ]

    config = tmp_path / "settings.toml"
    config.write_text("rslora = true\nno_shuffle = true\nno_double_quant = true\n")
    common = {"method": "qlora", "rank": 4, "lr": 0.01, "batch_size": 1}
    turned_off = {"rslora": False, "shuffle": True, "no_double_quant": False, "resume": False, "overwrite": True}
    assert train("off", config=config, **turned_off, **common) == train("plain", **common)
    assert train("on", config=config, **common) != train("plain", overwrite=True, **common)


def test_a_job_on_a_gpu_agrees_with_the_cpu(fixtures, tmp_path, gpu):
    job = {"model": fixtures / "llama", "data": fixtures / "chats.jsonl", "steps": 3, "lr": 0.003, "precision": "f32"}
    on_cpu = tightfit.train(**job, out=tmp_path / "cpu")
    on_gpu = tightfit.train(**job, out=tmp_path / "gpu", device=gpu["number"], gpu_budget="200MB")
    assert (on_cpu["device"], on_gpu["device"]) == ("cpu", gpu["name"])
    assert on_gpu["losses"] == pytest.approx(on_cpu["losses"], abs=1e-3)
    answers = [
        tightfit.generate(tmp_path / "gpu", "sky", max_tokens=8, precision="f32", device=device)["text"]
        for device in ("cpu", "gpu")
    ]
    assert answers[0] == answers[1]
    with pytest.raises(tightfit.WillNotFit, match="gpu_budget"):
        tightfit.train(**job, out=tmp_path / "small", device="gpu", gpu_budget="1MB")


def test_data_may_be_a_list(fixtures, tmp_path):
    rows = (fixtures / "chats.jsonl").read_text(encoding="utf-8").splitlines(keepends=True)
    parts = [tmp_path / "a, b.jsonl", tmp_path / "c.jsonl"]
    parts[0].write_text("".join(rows[:1]), encoding="utf-8")
    parts[1].write_text("".join(rows[1:]), encoding="utf-8")
    whole = tightfit.train(fixtures / "llama", fixtures / "chats.jsonl", tmp_path / "whole", steps=2)
    assert tightfit.train(fixtures / "llama", parts, tmp_path / "split", steps=2)["losses"] == whole["losses"]


def test_template_options_may_be_a_dict(fixtures, tmp_path):
    model = shutil.copytree(fixtures / "llama", tmp_path / "model")
    template = model / "chat_template.jinja"
    template.write_text("{% if enable_thinking %}{{ title }}{{ tags }}{% endif %}" + template.read_text())
    variables = {"enable_thinking": False, "title": "true", "tags": ["a,b", 1]}
    tightfit.train(model, fixtures / "chats.jsonl", tmp_path / "out", steps=1, template_option=variables)
    assert json.loads((tmp_path / "out/tightfit.json").read_text())["prompting"]["template_options"] == variables


def test_failures_are_exceptions_that_name_the_cause(fixtures, tmp_path):
    with pytest.raises(tightfit.UsageError, match="`rnak`"):
        tightfit.plan("7B", rnak=4)
    with pytest.raises(tightfit.Error, match="missing.jsonl"):
        tightfit.train(fixtures / "llama", tmp_path / "missing.jsonl", tmp_path / "out")
    with pytest.raises(tightfit.WillNotFit) as refusal:
        tightfit.train(fixtures / "llama", fixtures / "chats.jsonl", tmp_path / "out", budget="1MB")
    assert refusal.value.plan["peak_bytes"] > 10**6


def test_a_quantized_model_trains_within_its_plan(fixtures, tmp_path, capsys):
    model, data = tmp_path / "-nf4", fixtures / "chats.jsonl"
    sizes = tightfit.quantize(fixtures / "llama", model)
    run = tightfit.train(model, data, tmp_path / "out", eval_data=data, steps=5, lr=0.01, system="--a, b")
    assert sizes["bytes_after"] < sizes["bytes_before"] and run["eval_loss_after"] < run["eval_loss_before"]
    assert run["peak_rss_bytes"] <= min(run["planned_peak_bytes"], tightfit.plan(model)["peak_bytes"])
    assert "step 5/5" in capsys.readouterr().err
    assert tightfit.train(config=tmp_path / "out/train.toml", out=tmp_path / "again")["losses"] == run["losses"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_run_saves_when_its_caller_is_stopped(fixtures, tmp_path, stop):
    script = """
import signal, sys, tightfit
# A shell makes its background jobs ignore SIGINT, and the tests may be one.
signal.signal(signal.SIGINT, signal.default_int_handler)
tightfit.train(*sys.argv[1:], steps=10**6)
"""
    arguments = [sys.executable, "-c", script, fixtures / "llama", fixtures / "chats.jsonl", tmp_path]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as caller:
        next(line for line in caller.stderr if line.startswith("step "))
        caller.send_signal(stop)
        if stop == signal.SIGTERM:
            assert caller.wait() == -stop and (tmp_path / "adapter_model.safetensors").exists()
        assert ("KeyboardInterrupt" in caller.stderr.read()) == (stop == signal.SIGINT)
    # The run holds this lock until it ends.
    fcntl.flock(os.open(tmp_path, os.O_RDONLY), fcntl.LOCK_EX)
    assert (tmp_path / "checkpoint.tightfit").exists() and (tmp_path / "adapter_model.safetensors").exists()


def test_the_annotations_name_every_option_and_no_other():
    annotations = {
        "plan": tightfit.PlanOptions,
        "train": tightfit.TrainOptions,
        "evaluate": tightfit.EvalOptions,
        "generate": tightfit.GenerateOptions,
        "export": tightfit.ExportOptions,
        "quantize": tightfit.QuantizeOptions,
    }
    for job, names in tightfit._native.option_names():
        opposites = {name.removeprefix("no_") for name in names}
        arguments = {"model", *inspect.signature(getattr(tightfit, job)).parameters}
        assert set(annotations.pop(job).__annotations__) == {*names, *opposites} - arguments, job
    assert not annotations


def test_the_catalogs_are_listed():
    assert "rtx3060-12gb" in [device["name"] for device in tightfit.plan(list_devices=True)["devices"]]
    assert "llama" in tightfit.plan(list_models=True)["families"]


def test_an_option_that_is_given_twice_is_refused():
    with pytest.raises(tightfit.UsageError, match="`no_double_quant`, which is set already"):
        tightfit.plan("7B", no_double_quant=True, double_quant=True)


def test_a_callback_gets_the_events_in_place_of_stderr(fixtures, tmp_path, capsys):
    events = []
    data = tmp_path / "rows.csv"
    data.write_text("text,label\nGood,yes\nFine,Yes\n")
    run = tightfit.train(fixtures / "llama", data, tmp_path / "out", eval_data=data, steps=3, on_event=events.append)
    assert [event["loss"] for event in events if event["event"] == "step"] == pytest.approx(run["losses"])
    evaluations = [event["loss"] for event in events if event["event"] == "evaluated"]
    assert evaluations == [run["eval_loss_before"], run["eval_loss_after"]]
    # A label in two spellings earns a warning, which no callback can hide.
    drawn = capsys.readouterr().err
    assert "warning: " in drawn and "step 3/3" not in drawn


def test_a_callback_that_raises_loses_no_step(fixtures, tmp_path):
    def fail_at_step_2(event):
        if event["event"] == "step" and event["number"] == 2:
            raise KeyError("ours")

    job = {"model": fixtures / "llama", "data": fixtures / "chats.jsonl", "steps": 5}
    with pytest.raises(KeyError, match="ours"):
        tightfit.train(**job, out=tmp_path / "broken", on_event=fail_at_step_2)
    resumed = tightfit.train(**job, out=tmp_path / "broken", resume=True)
    assert resumed["resumed_after_step"] == 2
    assert resumed["losses"] == tightfit.train(**job, out=tmp_path / "whole")["losses"]


def test_a_stopped_export_leaves_no_file(fixtures, tmp_path):
    stop = threading.Event()

    def stop_midway(event):
        if event.get("done") == 2:
            stop.set()

    with pytest.raises(tightfit.Stopped):
        tightfit.export(fixtures / "llama", tmp_path / "model.gguf", on_event=stop_midway, stop=stop)
    assert not list(tmp_path.iterdir())


def test_divergence_has_its_own_exception(fixtures, tmp_path):
    with pytest.raises(tightfit.Diverged, match="`lr"):
        tightfit.train(fixtures / "llama", fixtures / "chats.jsonl", tmp_path, method="full", steps=30, lr=1000)


def test_loading_is_reported(fixtures):
    events = []
    tightfit.generate(fixtures / "llama", "Hello", max_tokens=1, on_event=events.append)
    loading = [event for event in events if event.get("activity") == "loading"]
    assert [event["done"] for event in loading] == list(range(loading[0]["total"] + 1))


def test_evaluate_and_generate_agree_with_the_command(fixtures):
    def command(*arguments):
        return json.loads(subprocess.check_output([sys.executable, "-m", "tightfit", *arguments, "--json"]))

    model = fixtures / "llama"
    data = fixtures / "chats.jsonl"
    assert tightfit.evaluate(model, data)["loss"] == command("eval", model, "--data", data)["loss"]
    events = []
    answer = tightfit.generate(model, "Hello", max_tokens=8, on_event=events.append)["text"]
    assert answer == command("generate", model, "--prompt", "Hello", "--max-tokens", "8")["text"]
    assert answer == "".join(event["text"] for event in events if event["event"] == "text")


def test_the_example_trains_stops_resumes_generates_and_exports(fixtures, tmp_path):
    example = Path(__file__).parents[1] / "examples/whole_run.py"
    arguments = [sys.executable, example, fixtures / "llama", fixtures / "chats.jsonl", tmp_path]
    printed = subprocess.check_output(arguments, text=True)
    assert "stopped after step 4" in printed and "resumed after step 4" in printed and "step 10: " in printed
    assert (tmp_path / "model.gguf").read_bytes().startswith(b"GGUF")


def test_an_error_cannot_drive_the_terminal(fixtures):
    with pytest.raises(tightfit.Error, match=r"\\u001b\[2Jmissing") as failure:
        tightfit.evaluate(fixtures / "llama", "\x1b[2Jmissing.jsonl")
    assert "\x1b" not in str(failure.value)


@pytest.mark.parametrize("ending", ["stop.set()", "os.kill(os.getpid(), 9)"])
def test_a_run_saves_although_its_caller_has_forked(fixtures, tmp_path, ending):
    script = f"""
import os, sys, threading, tightfit
stop = threading.Event()
def fork_and_end(event):
    if event["event"] == "step":
        if os.fork() == 0:
            os.read(0, 1)
            os._exit(0)
        {ending}
tightfit.train(*sys.argv[1:], steps=10**6, on_event=fork_and_end, stop=stop)
"""
    arguments = [sys.executable, "-c", script, fixtures / "llama", fixtures / "chats.jsonl", tmp_path]
    # The forked process lives until this block closes its stdin.
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as caller:
        caller.wait(timeout=120)
        deadline = time.monotonic() + 120
        while not (tmp_path / "tightfit.json").exists():
            assert time.monotonic() < deadline, "the run has not saved"
            time.sleep(0.05)
    assert (tmp_path / "checkpoint.tightfit").exists()


def test_pairs_are_trained_on_and_the_result_is_compared_with_its_base(fixtures, tmp_path):
    pairs = fixtures / "pairs.jsonl"
    run = tightfit.train(fixtures / "llama", pairs, tmp_path / "out", beta=0.5, steps=10, lr=0.01, precision="f32")
    assert run["objective"] == "dpo" and run["losses"][0] == pytest.approx(math.log(2), abs=1e-6)
    tuned, base = tightfit.evaluate(tmp_path / "out", pairs, others=["base"])["models"]
    assert (tuned["preference_accuracy"], base["preference_accuracy"]) == (1, 0.5)
    simpo = tightfit.evaluate(tmp_path / "out", pairs, objective="simpo", simpo_gamma=0)
    assert simpo["chosen_reward"] < 0, "its reward is a log-probability"
