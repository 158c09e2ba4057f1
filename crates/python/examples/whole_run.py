"""Trains with progress, stops, resumes, generates and exports: `python whole_run.py MODEL DATA OUT`."""

import sys
import threading

import tightfit

model, data, out = sys.argv[1:]
options = tightfit.TrainOptions(steps=10, rank=8, resume=True)
stop = threading.Event()


def show_progress(event: tightfit.Event) -> None:
    if event["event"] == "step":
        print(f"step {event['number']}: loss {event['loss']:.4f}")
        if event["number"] == 4:
            stop.set()


try:
    tightfit.train(model, data, f"{out}/adapter", on_event=show_progress, stop=stop, **options)
except tightfit.Stopped as stopped:
    print(stopped)

# The same call goes on from the checkpoint that the stop left.
run = tightfit.train(model, data, f"{out}/adapter", on_event=show_progress, **options)
print(f"resumed after step {run['resumed_after_step']}")

answer = tightfit.generate(f"{out}/adapter", "My parcel has not arrived.", max_tokens=16)
print(answer["text"])
tightfit.export(f"{out}/adapter", f"{out}/model.gguf", overwrite=True)
