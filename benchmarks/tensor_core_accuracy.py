"""Plots SmolLM2-135M's perplexity and KL divergence under an H100's arithmetic, by operand format. All is emulated.

The text is the start of the GNU General Public License, version 3, which Debian and Ubuntu ship.
"""

import argparse
from pathlib import Path

from matplotlib import pyplot, ticker

from shims import TensorCoreKnobs, TensorCoreShim, evaluate, load
from shims.cli.progress import on_stderr

MODEL = "HuggingFaceTB/SmolLM2-135M"
SETTINGS = {
    "f16": TensorCoreKnobs(operands="f16"),
    "bf16": TensorCoreKnobs(operands="bf16"),
    "fp8": TensorCoreKnobs(operands="e4m3"),
    "fp8 (sums moved to f32)": TensorCoreKnobs(operands="e4m3", promote_every=128),
    "MXFP8": TensorCoreKnobs(operands="mxfp8"),
    "NVFP4": TensorCoreKnobs(operands="nvfp4"),
    "MXFP4": TensorCoreKnobs(operands="mxfp4"),
}


def plot(report, path):
    figure, (left, right) = pyplot.subplots(1, 2, figsize=(10, 3.6), sharey=True, layout="constrained")
    for each in report.settings:
        left.errorbar(each.perplexity, each.label, xerr=report.baseline_perplexity * each.change_error, fmt="oC0")
        right.errorbar(each.kl, each.label, xerr=each.kl_error, fmt="oC1")
        for panel, value, spec in (left, each.perplexity, ".2f"), (right, each.kl, ".2g"):
            panel.annotate(format(value, spec), (value, each.label), (0, 6), textcoords="offset points", ha="center")
    left.axvline(
        report.baseline_perplexity, c="gray", ls="--", lw=0.6, label=f"float: {report.baseline_perplexity:.2f}"
    )
    left.legend(loc="upper right")
    left.set(xlabel="perplexity", xscale="log", ylim=(len(report.settings) - 0.5, -0.8))
    left.xaxis.set(major_locator=ticker.LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_formatter="")
    right.set(xlabel="mean KL from float, nats a token", xscale="log")
    for panel in left, right:
        panel.grid(alpha=0.3)
        panel.margins(x=0.08)
    figure.suptitle(f"SmolLM2-135M with an H100's tensor cores, emulated, on {report.tokens:,} tokens")
    figure.savefig(path, dpi=100, metadata={"Software": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, default=Path("/usr/share/common-licenses/GPL-3"))
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--context", type=int, default=256)
    parser.add_argument("--json", type=Path, help="also write the report here")
    parser.add_argument("--output", type=Path, default=Path("docs/images/tensor-core-accuracy.png"))
    options = parser.parse_args()
    chips = {label: TensorCoreShim(knobs) for label, knobs in SETTINGS.items()}
    with on_stderr():
        report = evaluate(load(MODEL), chips, options.text, context=options.context, tokens=options.tokens)
    print(report)
    if options.json:
        options.json.write_text(report.to_json())
    plot(report, options.output)


if __name__ == "__main__":
    main()
