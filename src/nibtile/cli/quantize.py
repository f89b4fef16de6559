"""`nibtile quantize`: write a model in FP4."""

from pathlib import Path
from typing import Annotated, Any

import typer

from nibtile.cli import models
from nibtile.cli.tables import print_table

_NO_FILE = "\0"  # which no command line can hold


def with_calibrate_valued(arguments: list[str]) -> list[str]:
    """typer has no option whose value may be left out, so a bare `--calibrate` is given one."""
    following = [*arguments[1:], "--"]
    return [
        f"{each}={_NO_FILE}" if each == "--calibrate" and after.startswith("-") and after != "-" else each
        for each, after in zip(arguments, following, strict=True)
    ]


@models.ending_cleanly()
def quantize(
    name: models.Model,
    out: Annotated[Path, typer.Argument(metavar="OUT", readable=False, help="The folder to write.")],
    fp4: models.Fp4 = models.Format("nvfp4"),  # noqa: B008
    rule: models.Rule = None,
    skip: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Leave these modules dense, such as '*.down_proj'.")
    ] = None,
    include: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Quantise these modules too, such as lm_head.")
    ] = None,
    calibrate: Annotated[
        str | None,
        typer.Option(metavar="[FILE]", help="Fit the weights to this text or JSON Lines, or to the model's own text."),
    ] = None,
    calibration_tokens: Annotated[
        int | None, typer.Option(min=2**10, max=2**20, metavar="N", help="By default 32,768 to 131,072, by its width.")
    ] = None,
    calibration_seed: Annotated[int, typer.Option(metavar="N", help="For drawing or writing those tokens.")] = 0,
    input_scales: Annotated[
        bool, typer.Option(help="Store calibrated NVFP4 input scales, by which other engines quantise activations too.")
    ] = True,
    device_name: models.Device = None,
    revision: models.Revision = None,
    trust_remote_code: models.Trust = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a model in OUT. Other files stay.")] = False,
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Compare the two models on this text, loading both.")
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=1, max=2**24, metavar="N", help="Of that text.")] = 8192,
    shard_mb: Annotated[int, typer.Option(min=1, max=2**30, metavar="N", help="A shard's size.")] = 5000,
) -> None:
    """Write a model with FP4 weights, in the compressed-tensors format."""
    from nibtile.hf import from_pretrained
    from nibtile.hf.calibration.request import Calibration
    from nibtile.hf.fp4 import converting, quality
    from nibtile.hf.fp4.plan import make_plan
    from nibtile.hf.fp4.recipe import check_recipe
    from nibtile.hf.fp4.source import load_tokenizer, open_source
    from nibtile.hf.generation.text import leading_tokens

    if calibrate is None and (calibration_tokens is not None or calibration_seed):
        raise ValueError("--calibration-tokens and --calibration-seed need --calibrate")
    recipe, device = check_recipe(str(fp4), rule, None, skip, include), models.device_of(device_name)
    converting.check_destination(out, overwrite)
    source = open_source(name, {"revision": revision, "trust_remote_code": trust_remote_code})
    plan = make_plan(source, recipe)
    if text is not None:  # a fault in the text should not wait for the end
        if not source.skeleton.can_generate() or source.config.is_encoder_decoder:
            raise ValueError(f"--text needs a causal language model, and this is a {type(source.skeleton).__name__}")
        tokenizer = load_tokenizer(source.folder, trust_remote_code)
        tokens = quality.read_tokens(text, tokenizer, max_tokens)
    calibration = None
    if calibrate is not None:
        given = calibrate == _NO_FILE or calibrate
        calibration = Calibration(plan, given, calibration_tokens, calibration_seed, trust_remote_code)

    outcome = converting.convert(
        plan,
        out,
        device,
        overwrite=overwrite,
        shard_bytes=shard_mb * 10**6,
        calibration=calibration,
        with_input_scales=input_scales,
    )
    _report(plan, outcome, out)
    if text is not None:
        original, quantized = (
            from_pretrained(each, device_map=device, trust_remote_code=trust_remote_code)
            for each in (source.folder, out)
        )
        found = quality.compare(original, quantized, tokens, leading_tokens(tokenizer))
        print(
            f"On {found.tokens:,} tokens of {text}: KL divergence {found.kl_divergence:.4f} nats a token, "
            f"perplexity {found.original_perplexity:.2f} -> {found.perplexity:.2f}, "
            f"the same likeliest token {found.same_top_token:.1%} of the time."
        )


def _report(plan: Any, outcome: Any, out: Path) -> None:
    from nibtile.hf import Report

    if fitted := outcome.output_errors:
        header, errors = ["output error", "uncalibrated"], {layer: each[0] for layer, each in fitted.items()}
        cells = {layer: ["not calibrated", ""] for layer in outcome.errors}
        cells |= {layer: [f"{error:.2%}" for error in each] for layer, each in fitted.items()}
    else:
        header, errors = ["relative error"], outcome.errors
        cells = {layer: [f"{error:.2%}"] for layer, error in errors.items()}
    kept = ["kept as it was", ""][: len(header)]
    rows = [(layer, kind, *cells.get(layer, kept)) for layer, kind in plan.report.changed.items()]
    print_table(("layer", "format", *header), rows)
    if plan.report.left:
        print(Report(left=plan.report.left))
    if growth := plan.growth():
        print(growth)
    sizes = " -> ".join(map(models.size_in_words, (outcome.bytes_before, outcome.bytes_after)))
    count = sum(kind != "fp8" for kind in plan.report.changed.values())
    print(f"\nWrote {out}: {sizes} ({outcome.bytes_after / outcome.bytes_before:.0%}), {count} layers in FP4.")
    if any(plan.formats[name] == "nvfp4" for name in plan.largest_inputs):
        print("By its input scales, other engines may quantise activations too. --no-input-scales prevents that loss.")
    if errors:
        worst, mean = max(errors, key=errors.__getitem__), sum(errors.values()) / len(errors)
        what = "Output error on held-out text" if fitted else "Error"
        print(f"{what}: {mean:.2%} on average, and at most {errors[worst]:.2%}, in {worst}.", flush=True)
