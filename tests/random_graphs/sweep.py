"""Random graphs against onnxruntime and torch's eager mode, at more seeds than the tests take.

python -m tests.random_graphs.sweep onnx 0 2000        # on chips that compile nothing
python -m tests.random_graphs.sweep torch 7 8 --lane   # one seed, on the lane too
"""

import argparse
import sys
import traceback
from collections import Counter

from tests.random_graphs.trials import ON_PAPER, ROUTES


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("route", choices=ROUTES)
    parser.add_argument("first", type=int)
    parser.add_argument("stop", type=int)
    parser.add_argument("--lane", action="store_true", help="compiles kernels for each graph")
    given = parser.parse_args()
    seeds, fired, failed = range(given.first, given.stop), Counter(), []
    for seed in seeds:
        try:
            fired += ROUTES[given.route](seed, [*ON_PAPER, *["lane"] * given.lane])
        except Exception:
            failed.append(seed)
            print(f"seed {seed}: {traceback.format_exc(limit=-3)}", flush=True)
    print("fired:", ", ".join(f"{name} x{count}" for name, count in fired.most_common()))
    print(f"{given.route}: {len(seeds) - len(failed)} of {len(seeds)} graphs agree", *failed)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
