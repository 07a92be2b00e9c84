"""Build the corpus if need be, run the workloads, and print the results or write them into the manual."""

from __future__ import annotations

import argparse
import importlib
import json
import subprocess
import sys
from pathlib import Path

from . import report
from .harness import run_workload

HERE = Path(__file__).parent
RESULTS = HERE / "results.json"
MODULES = [
    "raw_text",
    "streaming",
    "building",
    "chat",
    "cached",
    "storage",
    "workers",
    "tar_shards",
    "images",
    "objectives",
    "jax_bridge",
    "scale",
    "finding",
]


def main() -> None:
    workloads = {
        workload.name: (module, workload)
        for module in MODULES
        for workload in importlib.import_module(f"benchmarks.{module}").WORKLOADS
    }
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("only", nargs="*", help=f"default: all of {', '.join(dict.fromkeys([*MODULES, *workloads]))}")
    parser.add_argument("--data", type=Path, default=HERE / "data", help="folder for the corpus and the caches")
    parser.add_argument("--rounds", type=int, default=5, help="timed runs of each contender, at most")
    parser.add_argument("--write", action="store_true", help="update results.json, and the manual's tables")
    args = parser.parse_args()
    if unknown := set(args.only) - {*MODULES, *workloads}:
        parser.error(f"no such module or workload: {', '.join(sorted(unknown))}")
    data = args.data.absolute()
    if not (data / "corpus/text/07.jsonl.gz").exists():
        subprocess.run([sys.executable, HERE / "make_corpus.py", data / "corpus"], check=True)

    failed = []
    for name, (module, workload) in workloads.items():
        if args.only and not {name, module} & set(args.only):
            continue
        try:
            result = run_workload(f"benchmarks.{module}", workload, data, args.rounds)
        except RuntimeError as error:
            print(error, file=sys.stderr, flush=True)
            failed.append(name)
            continue
        print(report.section(name, result), flush=True)
        if args.write:
            results = (json.loads(RESULTS.read_text()) if RESULTS.exists() else {}) | {name: result}
            results = {name: results[name] for name in workloads if name in results}
            RESULTS.write_text(json.dumps(results, indent=1) + "\n")
            report.write_page(results, HERE.parent / "docs/performance.md")
    if failed:
        sys.exit(f"these workloads failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
