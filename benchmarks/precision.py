"""Time whole steps in each precision beside Stoker's own fp32, and weigh their activations.

Activations are the peak of tensor memory during a forward pass, over what was there before it.
"""

import argparse
import importlib
import statistics
from dataclasses import dataclass
from functools import partial

import torch
from models import Job
from turns import ratio, seconds, take_turns

import stoker


@dataclass
class Run:
    job: Job
    accelerator: stoker.Accelerator

    @classmethod
    def of(cls, job: Job, dtype: str) -> "Run":
        optimizer = torch.optim.AdamW(job.model.parameters(), 1e-4)
        config = stoker.AcceleratorConfig(dtype=dtype, verbose=False)
        ema = stoker.EMA(job.model, 0.999)
        return cls(
            job, stoker.Accelerator(job.model, optimizer, None, config, ema=ema, device="cpu")
        )

    def train(self) -> None:
        """Twice over the batches, so that the weights are in cache for most of it."""
        for batch in 2 * self.job.batches:
            self.accelerator.step(batch, self.job.loss)

    def activation_bytes(self) -> int:
        stoker.reset_pool_peak()
        before = stoker.pool_stats().live_bytes
        with self.accelerator.scope():
            for batch in self.job.batches:
                self.job.loss(self.job.model, batch)
        return stoker.pool_stats().peak_bytes - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", help="default: all")
    parser.add_argument("--dtypes", nargs="+", default=["bf16", "fp16", "f8_e4m3"])
    parser.add_argument("--module", default="models", help="where JOBS is defined")
    parser.add_argument("--seconds", type=float, default=5.0, help="for each job")
    arguments = parser.parse_args()

    jobs = importlib.import_module(arguments.module).JOBS
    columns = [f"{dtype} {what}" for what in ("time", "memory") for dtype in arguments.dtypes]
    print(f"{'job':12}{'fp32 ms':>8}" + "".join(f"{column:>15}" for column in columns))
    for name in arguments.jobs or jobs:
        runs = []
        for dtype in ["fp32", *arguments.dtypes]:
            torch.manual_seed(0)
            runs.append(Run.of(jobs[name](), dtype))
        full, *narrow = take_turns([partial(seconds, run.train) for run in runs], arguments.seconds)
        held, *less = (run.activation_bytes() for run in runs)
        ratios = [ratio(times, full) for times in narrow] + [part / held for part in less]
        skipped = sum(run.accelerator.skipped for run in runs)
        print(
            f"{name:12}{statistics.median(full) * 500 / len(runs[0].job.batches):8.1f}"
            + "".join(f"{value:15.2f}" for value in ratios)
            + (f"  ({skipped} updates skipped)" if skipped else ""),
            flush=True,
        )


if __name__ == "__main__":
    main()
