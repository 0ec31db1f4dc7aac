"""Times every algorithm and supporting task against its fastest baseline. Run it on an otherwise idle machine.

python benchmarks/speed.py [PATTERN ...]

A pattern such as "DDPG*" selects cases by name, and --list prints the names. Some cases need SBX: pip install sbx-rl
"""

import argparse
import tempfile
import warnings
from fnmatch import fnmatch

import async_speed
import gorila_speed
import growth
import mfec_speed
import replay_speed
import task_speed

MODULES = (replay_speed, task_speed, async_speed, mfec_speed, gorila_speed, growth)
CASES = {name: case for module in MODULES for name, case in module.CASES.items()}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--list", action="store_true")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=2.0, help="duration of one measurement")
    parser.add_argument(
        "--trained", nargs="+", default=[], help="saved models for the late cases, with the task in their path"
    )
    options = parser.parse_args()
    selected_names = [name for name in CASES if any(fnmatch(name, pattern) for pattern in options.patterns)]
    if options.list:
        parser.exit(message="\n".join(selected_names) + "\n")
    warnings.filterwarnings("ignore", ".* made no update")
    print("| Workload | Interface | Rate (1/s) | Baseline | Baseline rate (1/s) | Ratio |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as options.directory:
        for name in selected_names:
            CASES[name](name, options)
