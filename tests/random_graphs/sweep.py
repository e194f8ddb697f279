"""Random graphs against onnxruntime and torch's eager mode, at more seeds than the tests take.

python -m tests.random_graphs.sweep onnx 0 2000             # on chips that compile nothing
python -m tests.random_graphs.sweep torch 7 8 --chip lane   # one seed, on the lane's kernels
"""

import argparse
import sys
import traceback
import warnings
from collections import Counter

from tests.random_graphs.trials import CHIPS, ON_PAPER, ROUTES


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("route", choices=ROUTES)
    parser.add_argument("first", type=int)
    parser.add_argument("stop", type=int)
    parser.add_argument("--chip", action="append", choices=CHIPS, help="in place of the chips on paper")
    given = parser.parse_args()
    warnings.simplefilter("ignore", FutureWarning)  # torch.export gives one for each graph
    seeds, fired, failed = range(given.first, given.stop), Counter(), []
    for seed in seeds:
        try:
            fired += ROUTES[given.route](seed, given.chip or ON_PAPER)
        except Exception:
            failed.append(seed)
            print(f"seed {seed}: {traceback.format_exc(limit=-3)}", flush=True)
    print("fired:", ", ".join(f"{name} x{count}" for name, count in fired.most_common()))
    print(f"{given.route}: {len(seeds) - len(failed)} of {len(seeds)} graphs agree", *failed)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
