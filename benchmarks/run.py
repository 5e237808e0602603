"""Times torch_jagged beside its peers, in one process. Writes a table, JSON and a chart."""

import argparse
import dataclasses
import itertools
import json
import sys
import traceback
from pathlib import Path

import freezing
import gradients
import inference
import large
import lists
import matplotlib.pyplot as plt
import models
import nesting
import ops
import searches
import torch
import variants
from engines import ENGINES
from harness import NOT_FROZEN, OURS, OURS_EAGER, Result, measure, set_up
from tqdm import tqdm

PEERS = (
    "stock",
    "stock compiled",
    "padded",
    "sorted padded",
    "loop",
    "ATen",
    "FBGEMM",
    "flattened",
    "Awkward",
    "SciPy",
    NOT_FROZEN,
)
COLUMNS = (OURS, OURS_EAGER, *PEERS, *ENGINES)


def table(results: list[Result]) -> str:
    columns = [name for name in COLUMNS if any(name in r.seconds for r in results)]
    lines = [["ms", *columns, "best peer / ours", "MB, ours", "MB, peer"]]
    lines.append(["---"] + ["---:"] * (len(lines[0]) - 1))
    for r in results:
        times = [
            f"{float(f'{r.seconds[name] * 1e3:.3g}'):g}"
            if name in r.seconds
            else "fails" * (name in r.failed)
            for name in columns
        ]
        sizes = {name == OURS: f"{size / 1e6:.1f}" for name, size in r.peak_bytes.items()}
        memory = [sizes.get(is_ours, "") for is_ours in (True, False)]
        lines.append(
            [r.name, *times, f"{r.lead():.2f}" if r.lead() >= 1 else f"**{r.lead():.2f}**", *memory]
        )
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def chart(results: list[Result], path: Path) -> None:
    """The models and the common batch: each peer's time over ours."""
    shown = [r for r in results if "," not in r.name or r.name.endswith(", clicks")] or results
    figure, axes = plt.subplots(figsize=(8, 1.2 + 0.24 * len(shown)), layout="constrained")
    for peer, marker in zip((*PEERS, *ENGINES), "osD^vP*dp8hX<>", strict=True):
        points = [
            (r.seconds[peer] / r.seconds[OURS], y) for y, r in enumerate(shown) if peer in r.seconds
        ]
        if points:
            axes.scatter([x for x, _ in points], [y for _, y in points], marker=marker, label=peer)
    axes.axvline(1, color="black")
    axes.set_yticks(range(len(shown)), [r.name.removesuffix(", clicks") for r in shown])
    axes.set(xscale="log", xlabel="time, as a multiple of torch_jagged's", ylim=(len(shown), -1))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="parts of the names of the rows to run")
    parser.add_argument("--device", type=torch.device, default=torch.device("cpu"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--budget", type=float, default=0.3, help="seconds of timing a row")
    parser.add_argument("--no-compile", action="store_true", help="leave out what is compiled")
    parser.add_argument("--out", type=Path, default=Path("build/benchmark"))
    args = parser.parse_args()
    set_up(args.seed)

    device = args.device
    sources = [
        inference.rows(device),
        freezing.rows(device),
        models.rows(not args.no_compile, device),
        ops.rows(not args.no_compile, device),
        lists.rows(device),
        nesting.rows(device),
        searches.rows(device),
        gradients.rows(device),
        variants.rows(device),
    ]
    if device.type != "cpu":
        sources.append(large.rows(device))
    results, broken = [], []
    progress = tqdm(itertools.chain(*sources), unit=" rows", disable=None)
    for row in progress:
        if args.only and not any(word in row.name for word in args.only):
            continue
        progress.set_description(row.name)
        try:
            results.append(measure(row, device, args.budget))
        except Exception:  # the other rows are still worth having
            broken.append(row.name)
            progress.write(traceback.format_exc())
        else:
            progress.write(f"{row.name:44}{results[-1].lead():8.2f}x the best peer")
            for name, size in (result := results[-1]).best_sizes.items():
                progress.write(f"  {name:20}batches of {size:<4}cosine {result.cosines[name]:.5f}")

    args.out.mkdir(parents=True, exist_ok=True)
    setting = {
        "torch": torch.__version__,
        "device": str(args.device),
        "threads": torch.get_num_threads(),
        "isa": torch.backends.cpu.get_cpu_capability(),
        "seed": args.seed,
    }
    report = setting | {"rows": [dataclasses.asdict(result) for result in results]}
    (args.out / "results.json").write_text(json.dumps(report, indent=1))
    (args.out / "table.md").write_text(table(results))
    chart(results, args.out / "chart.png")
    print(table(results), f"Written to {args.out}", sep="\n")
    if broken:
        sys.exit(f"FAILED rows: {'; '.join(broken)}")


if __name__ == "__main__":
    main()
