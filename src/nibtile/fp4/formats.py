"""The constants that define the two formats and their rounding rules."""

BLOCK_SIZES = {"nvfp4": 16, "mxfp4": 32}
# The first rule of each format is `fp4.quantize`'s default.
RULES = {"nvfp4": ("nearest", "search"), "mxfp4": ("even", "floor", "rceil", "ceil")}
# For a model's weights, whose rounding is paid once.
MODEL_RULES = {"nvfp4": "search", "mxfp4": "even"}

# MXFP4: added to the float32 bits of a block's largest magnitude, this carries into the exponent when the rule
# takes the next scale up: from a significand of 1.75, above 1.5, above 1, or never.
MANTISSA_CARRY = {"even": 0x200000, "rceil": 0x3FFFFF, "ceil": 0x7FFFFF, "floor": 0}

# NVFP4: the tensor's largest magnitude over this is its tensor scale. `search` leaves room for larger block scales.
AMAX_DIVISOR = {"nearest": 6.0 * 448.0, "search": 6.0 * 256.0}
# Below this a tensor scale's reciprocal, over the least block scale, would overflow float32.
LEAST_GLOBAL_SCALE = 2.0**-118
# The scale codes that `search` tries, relative to the nearest one.
SEARCH_FIRST, SEARCH_LAST = -2, 6
# Magnitudes over the tensor scale count as at most this. It is far enough out of range to win for the largest block
# scale, and near enough that float32 errors do not all tie.
SEARCH_CEILING = 2.0**16

# The scale codes that GPTQ tries for a block: the first, relative to that of `nearest` or `floor`, and how many.
GPTQ_SCALES = {"nvfp4": (-5, 16), "mxfp4": (-1, 4)}

# The least float32 that each dtype rounds to Inf. A value that would be quantised to it takes the next code down.
OVERFLOW = {"float16": 2.0**16 - 2.0**4, "bfloat16": 2.0**128 - 2.0**119, "float32": float("inf")}

# With FP8 activations, both operands are rounded to E4M3 under one scale a row. A row of x has its largest magnitude
# over E4M3_MAX. A weight's row has the power of two that takes its largest block scale's exponent to FP8_TOP, and in
# NVFP4 six times that: then codes 6, 3 and 1.5 stay exact, which hold two thirds of a weight's energy.
E4M3_MAX = 448.0
FP8_TOP = {"mxfp4": 6, "nvfp4": 7}
FP8_LEAST_MXFP4_BYTE = 12  # a row's largest counts as at least this, so that the reciprocal of its scale fits
# A weight's ties go away from zero. No other value is within 1% of a tie, so times this, rounding to even does that.
FP8_TIES_AWAY = 1 + 2.0**-10
