"""Shared timing methods: interleave runs of this package and of a baseline, and report the median ratio."""

import statistics
import time

import torch as th
from stable_baselines3.common.callbacks import BaseCallback


class Stopwatch(BaseCallback):
    """Measures steps per second over whole rollouts from ``first_step`` on, and stops training after ``seconds``."""

    def __init__(self, first_step, seconds, print_rate=False):
        super().__init__()
        self.first_step, self.seconds, self.print_rate = first_step, seconds, print_rate
        self.start = self.rate = None

    def _on_rollout_start(self):
        now, step = time.perf_counter(), self.model.num_timesteps
        if self.start is None and step >= self.first_step:
            self.start = now, step
        elif self.start and not self.rate and now > self.start[0] + self.seconds:
            self.rate = (step - self.start[1]) / (now - self.start[0])
            if self.print_rate:  # a parent process parses this line
                print(f"rate {self.rate}")

    def _on_step(self):
        return self.rate is None


def measure_step_rate(model, seconds, threads=None, warmup_steps=8):
    """Continue training and return steps per second, after untimed warm-up. ``threads=None`` keeps torch's count."""
    thread_count = th.get_num_threads()
    th.set_num_threads(threads or thread_count)
    stopwatch = Stopwatch(model.num_timesteps + warmup_steps, seconds)
    model.learn(100_000, stopwatch, reset_num_timesteps=False)
    th.set_num_threads(thread_count)
    return stopwatch.rate


def measure_call_rate(function, seconds):
    start_time, call_count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start_time) < seconds:
        function()
        call_count += 1
    return call_count / elapsed


def select_fastest(measurements):
    """Run each measurement function once and return the one with the highest rate."""
    return max(measurements, key=lambda measure: measure()) if len(measurements) > 1 else measurements[0]


def find_trained_model(options, task):
    """Return the first ``--trained`` path that contains ``task``, or None."""
    return next((path for path in options.trained if task in path), None)


def format_rate(number):
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def compare_rates(name, interfaces, baselines, round_count=3):
    """Print a table row for each interface and baseline. Both dicts map a name to a function that returns a rate."""
    rounds = [{key: measure() for key, measure in (interfaces | baselines).items()} for _ in range(round_count)]
    medians = {key: format_rate(statistics.median(rates[key] for rates in rounds)) for key in interfaces | baselines}
    for interface in interfaces:
        for baseline in baselines:
            ratios = sorted(rates[interface] / rates[baseline] for rates in rounds)
            ratio = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
            print(
                f"| {name} | {interface} | {medians[interface]} | {baseline} | {medians[baseline]} | {ratio} |",
                flush=True,
            )
        if not baselines:
            print(f"| {name} | {interface} | {medians[interface]} | | | |", flush=True)
