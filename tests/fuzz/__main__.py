"""`python -m tests.fuzz --programs N --seed S` checks the programs of seeds S to S + N - 1."""

import argparse
import sys
from collections import Counter

from tqdm import tqdm

from tests.fuzz.judge import FAILED, judge, shrink
from tests.fuzz.programs import generate


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--programs", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    outcomes = Counter()
    for seed in tqdm(
        range(options.seed, options.seed + options.programs), unit="program", disable=None
    ):
        program = generate(seed)
        outcome = judge(program).outcome
        outcomes[outcome] += 1
        if outcome == FAILED:
            smallest, verdict = shrink(program)
            tqdm.write(f"{smallest}\n{verdict.detail}\n")
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()))
    return int(FAILED in outcomes)


if __name__ == "__main__":
    sys.exit(main())
