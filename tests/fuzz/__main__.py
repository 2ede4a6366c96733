"""`python -m tests.fuzz --programs N --seed S` checks the programs of seeds S to S + N - 1.

One seed in five also gives a program at the edge of a domain or of the floats' range.
"""

import argparse
import sys
from collections import Counter

from tqdm import tqdm

from tests.fuzz.edges import generate_edge_case
from tests.fuzz.judge import FAILED, judge, shrink
from tests.fuzz.programs import generate


def programs(seeds):
    for seed in tqdm(seeds, unit="seed", disable=None):
        yield generate(seed)
        if seed % 5 == 0:
            yield generate_edge_case(seed)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--programs", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    outcomes = Counter()
    for program in programs(range(options.seed, options.seed + options.programs)):
        outcome = judge(program).outcome
        outcomes[outcome] += 1
        if outcome == FAILED:
            smallest, verdict = shrink(program)
            tqdm.write(f"{smallest}\n{verdict.detail}\n")
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()))
    return int(FAILED in outcomes)


if __name__ == "__main__":
    sys.exit(main())
