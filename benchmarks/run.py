"""Times torch_jagged beside its peers, in one process. Writes a table, JSON and a chart."""

import argparse
import dataclasses
import json
import sys
import traceback
from collections.abc import Iterator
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
from harness import NOT_FROZEN, OURS, OURS_EAGER, Result, Row, measure, set_up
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


def save(results: list[Result], args: argparse.Namespace) -> None:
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


def guarded(name: str, rows: Iterator[Row], broken: list[str]) -> Iterator[Row]:
    """If one file fails to set up a row, the other files still run."""
    try:
        yield from rows
    except Exception:
        broken.append(f"the rest of {name}.py")
        traceback.print_exc()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="parts of the names of the rows to run")
    parser.add_argument(
        "--files", nargs="+", help="the files of rows to run, such as ops, in order"
    )
    parser.add_argument("--device", type=torch.device, default=torch.device("cpu"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--budget", type=float, default=0.3, help="seconds of timing a row")
    parser.add_argument("--no-compile", action="store_true", help="leave out what is compiled")
    parser.add_argument("--out", type=Path, default=Path("build/benchmark"))
    args = parser.parse_args()
    set_up(args.seed)

    device = args.device
    sources = {
        "large": large.rows(device) if device.type != "cpu" else iter(()),
        "inference": inference.rows(device),
        "freezing": freezing.rows(device),
        "models": models.rows(not args.no_compile, device),
        "ops": ops.rows(not args.no_compile, device),
        "lists": lists.rows(device),
        "nesting": nesting.rows(device),
        "searches": searches.rows(device),
        "gradients": gradients.rows(device),
        "variants": variants.rows(device),
    }
    if unknown := set(args.files or ()) - sources.keys():
        parser.error(f"--files takes {', '.join(sources)}, but got {', '.join(sorted(unknown))}")
    args.out.mkdir(parents=True, exist_ok=True)
    results: list[Result] = []
    broken: list[str] = []
    rows = (row for name in args.files or sources for row in guarded(name, sources[name], broken))
    progress = tqdm(rows, unit=" rows", disable=None)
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
            save(results, args)  # A time limit may end the run at any row.
            progress.write(f"{row.name:44}{results[-1].lead():8.2f}x the best peer")
            for name, size in (result := results[-1]).best_sizes.items():
                progress.write(f"  {name:20}batches of {size:<4}cosine {result.cosines[name]:.5f}")

    chart(results, args.out / "chart.png")
    print(table(results), f"Written to {args.out}", sep="\n")
    if broken:
        sys.exit(f"FAILED rows: {'; '.join(broken)}")


if __name__ == "__main__":
    main()
