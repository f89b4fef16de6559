"""`nibtile quantize`: write a model in FP4."""

from pathlib import Path
from typing import Annotated

import typer

from nibtile.cli import models
from nibtile.cli.tables import print_table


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
    from nibtile.hf import Report, from_pretrained
    from nibtile.hf.fp4 import converting, quality
    from nibtile.hf.fp4.plan import make_plan
    from nibtile.hf.fp4.recipe import check_recipe
    from nibtile.hf.fp4.source import load_tokenizer, open_source

    recipe, device = check_recipe(str(fp4), rule, None, skip, include), models.device_of(device_name)
    converting.check_destination(out, overwrite)
    source = open_source(name, {"revision": revision, "trust_remote_code": trust_remote_code})
    plan = make_plan(source, recipe)
    if text is not None:  # a fault in the text should not wait for the end
        if not source.skeleton.can_generate() or source.config.is_encoder_decoder:
            raise ValueError(f"--text needs a causal language model, and this is a {type(source.skeleton).__name__}")
        tokenizer = load_tokenizer(source.folder, trust_remote_code)
        tokens = quality.read_tokens(text, tokenizer, max_tokens)

    outcome = converting.convert(plan, out, device, overwrite=overwrite, shard_bytes=shard_mb * 10**6)
    errors = {layer: f"{error:.2%}" for layer, error in outcome.errors.items()}
    rows = [(layer, kind, errors.get(layer, "kept as it was")) for layer, kind in plan.report.changed.items()]
    print_table(("layer", "format", "relative error"), rows)
    if plan.report.left:
        print(Report(left=plan.report.left))
    if growth := plan.growth():
        print(growth)
    sizes = " -> ".join(map(models.size_in_words, (outcome.bytes_before, outcome.bytes_after)))
    count = sum(kind != "fp8" for kind in plan.report.changed.values())
    print(f"\nWrote {out}: {sizes} ({outcome.bytes_after / outcome.bytes_before:.0%}), {count} layers in FP4.")
    if outcome.errors:
        worst = max(outcome.errors, key=outcome.errors.__getitem__)
        mean = sum(outcome.errors.values()) / len(outcome.errors)
        print(f"Error: {mean:.2%} on average, and at most {outcome.errors[worst]:.2%}, in {worst}.", flush=True)
    if text is not None:
        original, quantized = (
            from_pretrained(each, device_map=device, trust_remote_code=trust_remote_code)
            for each in (source.folder, out)
        )
        start = [each for each in tokenizer("a").input_ids[:1] if each == tokenizer.bos_token_id]
        found = quality.compare(original, quantized, tokens, start)
        print(
            f"On {found.tokens:,} tokens of {text}: KL divergence {found.kl_divergence:.4f} nats a token, "
            f"perplexity {found.original_perplexity:.2f} -> {found.perplexity:.2f}, "
            f"the same likeliest token {found.same_top_token:.1%} of the time."
        )
