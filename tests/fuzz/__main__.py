"""`python -m tests.fuzz --programs N --seed S` checks the programs of seeds S to S + N - 1.

One seed in five also gives a program at the edge of a domain or of the floats' range, and every
other one a program of loops, look-ups, small matrices and nested transforms. Each also gives a
training script, which is run eagerly and inside `auto_compile`.
"""

import argparse
import sys
from collections import Counter
from contextlib import nullcontext

from tqdm import tqdm

from tests import emulated_gpu
from tests.fuzz.edges import generate_edge_case
from tests.fuzz.judge import AGREED, FAILED, judge, shrink
from tests.fuzz.native import generate_native_case
from tests.fuzz.programs import generate
from tests.fuzz.scripts import check_script


def programs(seed):
    yield generate(seed)
    if seed % 5 == 0:
        yield generate_edge_case(seed)
    if seed % 2:
        yield generate_native_case(seed)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--programs", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--engine", choices=["eager", "interpreted", "compiled", "dynamic", "deferred"]
    )
    parser.add_argument("--gpu", choices=["emulated", "real"], help="compare a GPU with the CPU")
    options = parser.parse_args()
    with emulated_gpu.installed() if options.gpu == "emulated" else nullcontext():
        return run(options, "gpu" if options.gpu else "cpu")


def run(options, place):
    outcomes = Counter()
    seeds = range(options.seed, options.seed + options.programs)
    for seed in tqdm(seeds, unit="seed", disable=None):
        for program in programs(seed):
            outcome = judge(program, options.engine, place).outcome
            outcomes[outcome] += 1
            if outcome == FAILED:
                smallest, verdict = shrink(program, place)
                tqdm.write(f"{smallest}\n{verdict.detail}\n")
        if options.engine in (None, "deferred"):
            difference = check_script(seed, place)
            outcomes[FAILED if difference else f"scripts {AGREED}"] += 1
            if difference:
                tqdm.write(f"{difference}\n")
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()))
    return int(FAILED in outcomes)


if __name__ == "__main__":
    sys.exit(main())
