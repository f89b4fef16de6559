"""`nibtile quantize`: write a model in FP4."""

import argparse
from pathlib import Path
from typing import Any

import torch

from nibtile.cli import models

SUMMARY = "write a model with FP4 weights, in the compressed-tensors format"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_arguments(parser, "nvfp4")
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder to write")
    parser.add_argument("--overwrite", action="store_true", help="replace a model that is in OUT; other files stay")
    parser.add_argument("--text", type=Path, metavar="FILE", help="compare the two models on this text, loading both")
    parser.add_argument(
        "--max-tokens", type=models.up_to(2**24), default=8192, metavar="N", help="of that text (default: %(default)s)"
    )
    parser.add_argument(
        "--shard-mb", type=models.up_to(2**30), default=5000, metavar="N", help="a shard's size (default: %(default)s)"
    )


def run(options: argparse.Namespace) -> None:
    from nibtile.hf import Report
    from nibtile.hf.fp4 import converting, quality
    from nibtile.hf.fp4.plan import check_recipe, make_plan
    from nibtile.hf.fp4.source import load_tokenizer, open_source

    (format, rule), device, out = check_recipe(options.fp4, options.rule), models.device_of(options), options.out
    converting.check_destination(out, options.overwrite)
    source = open_source(options.model, {"revision": options.revision, "trust_remote_code": options.trust_remote_code})
    plan = make_plan(source, format, rule)
    if options.text is not None:  # a fault in the text should not wait for the end
        if not source.skeleton.can_generate() or source.config.is_encoder_decoder:
            raise ValueError(f"--text needs a causal language model, and this is a {type(source.skeleton).__name__}")
        tokenizer = load_tokenizer(source.folder, options.trust_remote_code)
        tokens = quality.read_tokens(options.text, tokenizer, options.max_tokens)

    outcome = converting.convert(plan, out, device, overwrite=options.overwrite, shard_bytes=options.shard_mb * 10**6)
    width = max(map(len, plan.layers))
    print(f"{'layer':<{width}}  format  relative error")
    for name, kind in plan.report.changed.items():
        error = f"{outcome.errors[name]:.2%}" if name in outcome.errors else "kept as it was"
        print(f"{name:<{width}}  {kind:<6}  {error}")
    if plan.report.left:
        print(Report(left=plan.report.left))
    sizes = " -> ".join(map(models.size_in_words, (outcome.bytes_before, outcome.bytes_after)))
    print(
        f"\nWrote {out}: {sizes} ({outcome.bytes_after / outcome.bytes_before:.0%}), {len(plan.layers)} layers in FP4."
    )
    if outcome.errors:
        worst = max(outcome.errors, key=outcome.errors.__getitem__)
        mean = sum(outcome.errors.values()) / len(outcome.errors)
        print(f"Error: {mean:.2%} on average, and at most {outcome.errors[worst]:.2%}, in {worst}.", flush=True)
    if options.text is not None:
        _compare(source.folder, options, device, tokenizer, tokens)


def _compare(folder: Path, options: argparse.Namespace, device: torch.device, tokenizer: Any, tokens: Any) -> None:
    from nibtile.hf import from_pretrained
    from nibtile.hf.fp4.quality import compare

    both = [
        from_pretrained(each, device_map=device, trust_remote_code=options.trust_remote_code)
        for each in (folder, options.out)
    ]
    found = compare(
        both[0], both[1], tokens, [each for each in tokenizer("a").input_ids[:1] if each == tokenizer.bos_token_id]
    )
    print(
        f"On {found.tokens:,} tokens of {options.text}: KL divergence {found.kl_divergence:.4f} nats a token, "
        f"perplexity {found.original_perplexity:.2f} -> {found.perplexity:.2f}, "
        f"the same likeliest token {found.same_top_token:.1%} of the time."
    )
