"""How time and memory grow: with a second core, at ten times the size, and on ten million frames.

python benchmarks/scale.py
"""

import subprocess
import sys
import threading
import time
import timeit
from dataclasses import replace

import numpy as np
import psutil
import torch
from hmm_cases import MAIN, build

import thmm_ext as te


def data(model, count, length):
    """Drawn in short parts, so that making it leaves no peak of memory behind."""
    part = model.sample(min(count, 3000), min(length, 100_000), random_state=0).numpy().astype(np.float32)
    return np.tile(part, (-(-count // len(part)), length // part.shape[1], 1))[:count]


def ns_a_frame(method, X, threads):
    torch.set_num_threads(threads)
    return (
        min(timeit.repeat(lambda: method(X), number=1, repeat=15 if X.nbytes < 2e7 else 4))
        / X[..., 0].size
        * 1e9
    )


def extra_megabytes(method, X):
    """The most that the process grows by during a call, sampled every millisecond."""
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch():
        while not done.wait(0.001):
            sizes.append(process.memory_info().rss)

    (watcher := threading.Thread(target=watch)).start()
    method(X)
    done.set(), watcher.join()
    return (max(sizes) - sizes[0]) / 1e6


def operations(w):
    """Of scoring a frame, counted as the plain matrix products would."""
    substates = w.states * w.components
    return 4 * substates * w.features + 2 * w.states**2 + 2 * substates * w.components * (w.kind == "coupled")


def peak_gflops():
    """What the best matrix product at hand reaches on every core, in float32."""
    import jax

    matrix, product = jax.numpy.ones((2048, 2048)), jax.jit(lambda a: a @ a)
    square = torch.ones(2048, 2048)
    runs = (lambda: product(matrix).block_until_ready(), lambda: square @ square)
    return 2 * 2048**3 / min(min(timeit.repeat(run, number=1, repeat=5)) for run in runs) / 1e9


def iteration_microseconds():
    """Of EM on a 3-state Gaussian HMM and 200 frames, where nearly all the cost is fixed."""
    X = np.random.default_rng(0).normal(np.repeat([0, 3, 6, 0], 50))[None, :, None]
    model = te.TemporalHMM.gaussian(3, random_state=0).fit(X).set_params(max_iter=1000, tol=None)
    return min(timeit.repeat(lambda: model.fit(X), number=1, repeat=10)) * 1e3


def main():
    cores, ldm = torch.get_num_threads(), te.LinearDynamicModel
    models = {name: (build(w, np.random.default_rng(0))[0], w) for name, w in MAIN.items()}
    for name, states, like in (
        ("LDM segments", 12, MAIN["phone"]),
        ("LDM long", 4, replace(MAIN["batch"], count=1, length=100_000)),
    ):
        frames = data(build(like, np.random.default_rng(0))[0], like.count, like.length)
        models[name] = ldm(states, max_iter=3).fit(frames), like
    print(
        f"| workload | task | ns a frame | gain from {cores} cores | ns at 10x the size | its extra MB | GFLOP/s |"
    )
    print("|---" * 7 + "|")
    for name, (model, w) in models.items():
        X = data(model, w.count, w.length)
        large = data(model, *((10 * w.count, w.length) if w.count > 1 else (1, 100 * w.length)))
        for task, method in (("score", model.log_probability), ("E-step", model.summarize)):
            memory = extra_megabytes(method, large)
            alone, usual, grown = (
                ns_a_frame(method, X, 1),
                ns_a_frame(method, X, cores),
                ns_a_frame(method, large, cores),
            )
            rate = f"{operations(w) / usual:.0f}" if task == "score" and name in MAIN else ""
            print(
                f"| {name} | {task} | {usual:.0f} | {alone / usual:.2f} | {grown:.0f} | {memory:.0f} | {rate} |",
                flush=True,
            )
    print(
        "\nA single sequence grows 100 times, to ten million frames. "
        f"A large matrix product: {peak_gflops():.0f} GFLOP/s."
    )
    print(
        f"One EM iteration of a 3-state Gaussian HMM on 200 frames takes {iteration_microseconds():.0f} µs."
    )
    for command in ("--help", "demo"):
        times = []
        for _ in range(3):
            began = time.perf_counter()
            subprocess.run([sys.executable, "-m", "thmm_ext", command], check=True, capture_output=True)
            times.append(time.perf_counter() - began)
        print(f"`thmm {command}` takes {min(times):.2f} s from start to exit.")


if __name__ == "__main__":
    main()
