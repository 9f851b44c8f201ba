"""Time the update and whole steps on a GPU.

The update is AdamW with clipping and an EMA on 124M weights, against the bandwidth of a large copy.

A step is a fine-tune of a language model on padded batches in bf16, with clipping and AdamW. The
peers are an expert's loop, with autocast and fused AdamW, without and with torch.compile. Each
contender has a process of its own, and none waits for the GPU between steps. Its memory is what a
step takes beyond the weights and the optimizer's state.
"""

import argparse
import multiprocessing
import statistics
import warnings
from collections.abc import Callable
from functools import partial
from itertools import chain
from multiprocessing.connection import Connection

import torch
from contenders import RATE, Step, trainable, tune
from finetunes import labels_of, texts
from lanes import messages
from models import Job, own_loss
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM
from turns import ratio, seconds, take_turns

import stoker

GPT2_LAYER = [(2304, 768), (768, 768), (3072, 768), (768, 3072), (2304,), (3072,), *6 * [(768,)]]
GPT2 = [(50_257, 768), (1024, 768), *12 * GPT2_LAYER]
BYTES_A_WEIGHT = 40
CALLS_A_TURN = 5
CONTENDERS = [("tuned", "stoker"), ("compiled", "stoker compiled")]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def small() -> Job:
    """For trying this script, even without a GPU."""
    config = GPT2Config(n_layer=1, n_embd=16, n_head=2, use_cache=False)
    batch = texts(config.vocab_size, 2, 16)
    return Job(GPT2LMHeadModel(config), [batch | labels_of(batch)], own_loss)


def gpt2() -> Job:
    """GPT-2, all of whose weights train."""
    config = GPT2Config(use_cache=False)
    batch = texts(config.vocab_size, 32, 512)
    return Job(GPT2LMHeadModel(config), [batch | labels_of(batch)], own_loss)


def chat() -> Job:
    """Llama 3.2 1B with rank-8 adapters on every linear layer, which learn the answers alone."""
    config = LlamaConfig(
        num_hidden_layers=16,
        hidden_size=2048,
        intermediate_size=8192,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=128_256,
        tie_word_embeddings=True,
        use_cache=False,
    )
    adapters = LoraConfig(r=8, target_modules="all-linear")
    batch = texts(config.vocab_size, 16, 512)
    model = get_peft_model(LlamaForCausalLM(config), adapters)
    tune(model, "bf16")
    return Job(model, [batch | labels_of(batch, prompt=128)], own_loss)


JOBS = {job.__name__: job for job in (small, gpt2, chat)}


def milliseconds_of(work: Callable[[], object]) -> float:
    def turn() -> None:
        for _ in range(CALLS_A_TURN):
            work()
        torch.get_device_module(DEVICE).synchronize()

    work()
    torch.get_device_module(DEVICE).synchronize()
    return 1000 * seconds(turn) / CALLS_A_TURN


def time_update(duration: float) -> str:
    model = nn.ParameterList(torch.randn(shape, device="cuda") for shape in GPT2)
    weights = list(model)
    gradients = [torch.randn_like(weight) for weight in weights]
    config = stoker.AcceleratorConfig(verbose=False)
    optimizer = torch.optim.AdamW(weights)
    accelerator = stoker.Accelerator(model, optimizer, config=config, ema=stoker.EMA(model))

    def update() -> None:
        accelerator.backward(weights[-1].sum())
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
        accelerator.update()

    def on_gpu_alone(work: Callable[[], object]) -> float:
        """In a step, the host queues the update while the GPU is still busy with backward."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(20_000_000)
        start.record()
        work()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end))

    moved = BYTES_A_WEIGHT * sum(weight.numel() for weight in weights)
    source, target = torch.randn(2, moved // 8, device="cuda")
    copy = partial(on_gpu_alone, lambda: target.copy_(source))
    contenders = [copy, partial(on_gpu_alone, update), partial(milliseconds_of, update)]
    copies, updates, back_to_back = take_turns(contenders, duration)
    print(
        f"update: {statistics.median(updates):.2f} ms on the GPU, {ratio(copies, updates):.0%} of "
        f"a copy's {moved / statistics.median(copies) / 1e6:.0f} GB/s; "
        f"{statistics.median(back_to_back):.2f} ms back to back, with the host's share"
    )
    return f"update {ratio(copies, updates):.0%} of the bandwidth"


def step_of(contender: str, job: Job, mode: str) -> Step:
    weights, compiles = trainable(job.model), contender.endswith("compiled")
    if contender.startswith("stoker"):
        warnings.filterwarnings("error", "torch.compile failed|Stoker: the CUDA")
        config = stoker.AcceleratorConfig(dtype="bf16", verbose=False)
        config = config.replace(compile=True, compile_mode=mode) if compiles else config
        accelerator = stoker.Accelerator(job.model, torch.optim.AdamW(weights, RATE), config=config)
        return lambda batch: accelerator.step(batch, job.loss)

    torch.set_float32_matmul_precision("high")
    optimizer = torch.optim.AdamW(weights, RATE, fused=True)
    forward = torch.compile(job.loss, mode=mode) if compiles else job.loss

    def step(batch: object) -> None:
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = forward(job.model, batch)
        loss.backward()
        nn.utils.clip_grad_norm_(weights, max_norm=1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def profile_of(step: Callable[[], object]) -> str:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    kernels = sorted(profile.key_averages(), key=lambda each: -each.device_time_total)
    lines = [
        f"{each.device_time_total / 1000:8.2f} ms {each.count:5} x {each.key[:110]}"
        for each in kernels
    ]
    total = sum(each.device_time_total for each in kernels) / 1000
    return "\n".join([f"{total:.2f} ms in kernels", *lines[:25]])


def contend(contender: str, name: str, mode: str, pipe: Connection) -> None:
    """Takes a first step, and then answers each request. It holds little memory meanwhile."""
    torch.manual_seed(0)
    with torch.device(DEVICE):
        job = JOBS[name]()
    step = partial(step_of(contender, job, mode), job.batches[0])

    def gibibytes() -> float:
        tracker = stoker.MemoryTracker()
        tracker.start()
        resting = tracker.stop()["peak_mb"]
        tracker.start()
        step()
        return float(tracker.stop()["peak_mb"] - resting) / 1024

    answers: dict[str, Callable[[], object]] = {
        "start": partial(seconds, step),
        "time": partial(milliseconds_of, step),
        "memory": gibibytes,
        "profile": partial(profile_of, step),
    }
    torch.cuda.empty_cache()
    for request in messages(pipe):
        answer = answers[request]()
        torch.cuda.empty_cache()
        pipe.send(answer)


class Contender:
    def __init__(self, contender: str, name: str, mode: str) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        with theirs:
            self._process = context.Process(target=contend, args=(contender, name, mode, theirs))
            self._process.start()

    def ask(self, request: str) -> float:
        self.pipe.send(request)
        answer: float = self.pipe.recv()
        return answer

    def close(self) -> None:
        self.pipe.close()
        self._process.join()


def race(name: str, lanes: dict[str, Contender], run: argparse.Namespace) -> str:
    *_, peer, ours = lanes
    turns = take_turns([partial(lane.ask, "time") for lane in lanes.values()], run.seconds)
    times = dict(zip(lanes, turns, strict=True))
    speeds = {contender: ratio(times[peer], times[contender]) for contender in lanes}
    memory = {contender: lane.ask("memory") for contender, lane in lanes.items()}
    for contender, lane in lanes.items():
        print(
            f"{name}, {contender}: {statistics.median(times[contender]):.1f} ms, "
            f"{speeds[contender]:.2f}x as fast as {peer}; "
            f"{memory[contender]:.2f} GiB, {memory[contender] / memory[peer]:.0%} of that one's"
        )
        if run.profile:
            print(lane.ask("profile"))
    return f"{name} {speeds[ours]:.2f}x in {memory[ours] / memory[peer]:.0%} of the memory"


def time_steps(run: argparse.Namespace) -> list[str]:
    contenders = [*CONTENDERS[0]] if run.mode == "none" else [*chain(*CONTENDERS)]
    lanes = {
        name: {each: Contender(each, name, run.mode) for each in contenders} for name in run.jobs
    }
    try:
        # They compile side by side, since that takes far longer than the race.
        compiling = [
            lanes[name][each] for name in lanes for each in contenders if "compiled" in each
        ]
        for lane in compiling:
            lane.pipe.send("start")
        for lane in compiling:
            lane.pipe.recv()
        return [race(name, lanes[name], run) for name in run.jobs]
    finally:
        for lane in (lane for of_job in lanes.values() for lane in of_job.values()):
            lane.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="*", choices=JOBS, default=["gpt2", "chat"])
    # A CUDA graph's replay allocates nothing, so its memory could not be measured in this way.
    modes = ["default", "max-autotune-no-cudagraphs", "none"]
    parser.add_argument("--mode", choices=modes, default="default", help="of torch.compile")
    parser.add_argument("--seconds", type=float, default=2.0, help="for each measurement")
    parser.add_argument("--profile", action="store_true", help="list each contender's kernels")
    run = parser.parse_args()
    if DEVICE == "cpu" and run.jobs != ["small"]:
        parser.error("torch finds no GPU")

    results = []
    if DEVICE == "cuda":
        print(torch.cuda.get_device_name(), "with torch", torch.__version__)
        results.append(time_update(run.seconds))
        torch.cuda.empty_cache()
    print("; ".join(results + time_steps(run)))


if __name__ == "__main__":
    main()
