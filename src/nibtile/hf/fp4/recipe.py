"""What a user asks of quantisation."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from transformers.quantizers import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from nibtile.fp4.formats import MODEL_RULES, RULES
from nibtile.fp4.tensor import check_activations, check_format
from nibtile.runtime.checks import check_choice

METHOD = "nibtile"
Globs = str | Iterable[str] | None


class Recipe(NamedTuple):
    """With no format, every layer stays as it is stored."""

    format: str | None = None
    rule: str = ""
    activations: str | None = None
    skip: tuple[str, ...] = ()
    include: tuple[str, ...] = ()


def check_recipe(
    format: str | None, rule: str | None, activations: str | None = None, skip: Globs = (), include: Globs = ()
) -> Recipe:
    """Names come back in lower case, and with no rule the format's best."""
    activations = check_activations(activations)
    skip, include = _checked_globs("skip", skip), _checked_globs("include", include)
    if format is None:
        for name, value in ("rule", rule), ("skip", list(skip) or None), ("include", list(include) or None):
            if value is not None:
                raise ValueError(f"{name} is {value!r}, but there is no format to quantise to")
        return Recipe(activations=activations)
    format = check_format("fp4", format)
    rule = MODEL_RULES[format] if rule is None else str(rule).lower()
    check_choice(f"rule, for {format},", rule, RULES[format])
    return Recipe(format, rule, activations, skip, include)


def _checked_globs(option: str, given: Globs) -> tuple[str, ...]:
    globs = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if given is not None and not all(isinstance(each, str) for each in globs):
        raise TypeError(f"{option} is {given!r}, but must be globs, such as ['*.down_proj']")
    return tuple(each for each in globs if each is not None)


def matched_by(option: str, glob: str, layers: Collection[str]) -> list[str]:
    """The layers that it names, and those inside the modules that it names."""

    def matching(pattern: str) -> list[str]:
        return [name for name in layers if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]

    if found := matching(glob):
        return found
    hint = f"; did you mean '*.{glob}'?" if matching(f"*.{glob}") else f", such as {next(iter(layers), None)!r}"
    raise ValueError(f"{option} has {glob!r}, which matches none of the model's linear layers and experts{hint}")


@register_quantization_config(METHOD)
class FP4Config(QuantizationConfigMixin):
    """For transformers' `quantization_config=`: quantise a dense checkpoint's layers as they load.

    Args:
        format: "nvfp4" or "mxfp4".
        rule: one of `fp4.quantize`'s. By default "search" for NVFP4, and "even" for MXFP4.
        activations: `fp4.linear`'s, for the FP4 linear layers. "fp8" applies to experts too. None is weights only.
        skip: globs of modules to leave dense, such as "*.down_proj".
        include: globs of modules to quantise that would stay dense, such as "lm_head". `skip` comes first.
    """

    def __init__(
        self,
        format: str,
        *,
        rule: str | None = None,
        activations: str | None = None,
        skip: Globs = (),
        include: Globs = (),
    ) -> None:
        recipe = check_recipe(check_format("format", format), rule, activations, skip, include)
        self.quant_method: Any = METHOD
        self.format, self.rule, self.activations = recipe[:3]
        self.skip, self.include = list(recipe.skip), list(recipe.include)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        own = {name: value for name, value in config_dict.items() if name != "quant_method"}
        return super().from_dict(own, return_unused_kwargs, **kwargs)

    def _recipe(self) -> Recipe:
        return check_recipe(self.format, self.rule, self.activations, self.skip, self.include)
