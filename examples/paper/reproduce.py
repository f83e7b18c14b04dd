"""Reproduce the experiments of Parker, Bayer and Seljak 2025 with the shipped models. The same command resumes."""

import argparse
from pathlib import Path

from figures import FIGURES
from study import FULL, QUICK, Study
from tables import TABLES

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the directory for the simulations, the figures and results.md")
    parser.add_argument("--quick", action="store_true", help="tiny boxes, to try the code: its figures mean nothing")
    args = parser.parse_args()
    study = Study(args.out, QUICK if args.quick else FULL)
    report = "\n\n".join(f"## {title}\n\n{make(study)}" for title, make in TABLES.items())
    (args.out / "results.md").write_text(f"{report}\n", encoding="utf-8")
    for name, draw in FIGURES.items():
        draw(study).savefig(args.out / f"{name}.png", dpi=110)
    print(report)
