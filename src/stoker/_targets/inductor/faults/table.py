"""Every known way in which Inductor's code differs from eager, with its remedy and its test."""

import torch

from stoker._targets.inductor.faults import arithmetic, checks, grids, lists, reductions, rows
from stoker._targets.inductor.faults.remedy import ANY, Fault, always
from stoker._torch import numbers
from stoker._torch.inductor import loops, writes

aten = torch.ops.aten
_DIVISIONS = "div floor_divide remainder fmod"
_INDEXED = (
    "index_select index_add index_copy index_reduce gather scatter scatter_add scatter_reduce"
)
_AVERAGES = "avg_pool2d avg_pool3d _adaptive_avg_pool2d avg_pool2d_backward avg_pool3d_backward"
_FILLS = "full full_like new_full scalar_tensor fill masked_fill constant_pad_nd"

FAULTS = (
    # Writes.
    Fault(
        "copies_of_written_inputs",
        "A clone is dropped as needless, though its source is then overwritten.",
        patches=(writes.keeping_copies_of_written_inputs,),
    ),
    Fault(
        "scatters_in_place",
        "A scatter is done in place while it reads that memory, or its result outlives it.",
        patches=(writes.only_where_unobserved,),
    ),
    Fault(
        "values_from_the_target",
        "A write computes its values or its places from elements that it has overwritten.",
        patches=(writes.reading_before_writing,),
    ),
    Fault(
        "second_writes",
        "A second write to a tensor is fused with a loop that still reads other elements of it.",
        patches=(writes.seeing_earlier_writes,),
    ),
    Fault(
        "reshaped_readers",
        "A loop that is reshaped to be fused forgets that it has to wait for a write.",
        patches=(writes.keeping_the_order_of_writes,),
    ),
    Fault(
        "whole_writes",
        "A write to all of a tensor redirects the earlier writes to it, which then land last.",
        patches=(writes.writing_to_the_buffer,),
    ),
    Fault(
        "writes_after_errors",
        "A write to an input is made before a check that fails.",
        patches=(writes.checking_before_writing,),
    ),
    Fault(
        "lists_of_tensors",
        "A `foreach` operator overwrites what it still has to read, and has no other remedy.",
        eager={lists.OPERATORS: lists.has_no_spelling},
        spelled={lists.OPERATORS: lists.one_by_one},
    ),
    # Indices and loops.
    Fault(
        "clamped_indices",
        "A loop whose index is clamped and then divided does not build.",
        patches=(loops.with_unknown_ranges,),
    ),
    Fault(
        "flat_positions",
        "An argmax over several dimensions counts in the order of memory.",
        spelled={"argmax argmin": reductions.flat_position},
    ),
    Fault(
        "positions_in_windows",
        "Among NaNs, padding or a large window, the maximum is found in another place.",
        eager={
            "max_pool2d_with_indices max_pool3d_with_indices": lambda call: 1 in call.used,
            "adaptive_max_pool2d adaptive_max_pool3d": always,
            "fractional_max_pool2d fractional_max_pool3d": always,
        },
    ),
    Fault(
        "reversed_indices",
        "An index that runs backwards is given C's modulus, which can be negative.",
        patches=(loops.floored_modulus,),
    ),
    Fault(
        "uneven_splits",
        "A loop is split by a divisor that does not divide its length.",
        patches=(loops.splitting_evenly,),
    ),
    Fault(
        "square_tiles",
        "A reduction that is vectorised in two dimensions mishandles its edges.",
        patches=(loops.reducing_in_one_dimension,),
    ),
    Fault(
        "indexed_tiles",
        "A loop that gathers from a transposed tensor does not build.",
        patches=(loops.transposing_no_indexed_tiles,),
    ),
    Fault(
        "accumulating_stores",
        "Vectorised, a store that adds can count its place in a tile twice, and leave its buffer.",
        eager={"index_add": rows.are_wide},
        spelled={"index_put": rows.put},
        patches=(loops.accumulating_one_by_one,),
    ),
    Fault(
        "reduced_bytes",
        "A vector of bytes has more lanes than are loaded, and its reduction reads them all.",
        patches=(loops.reducing_bytes_one_by_one,),
    ),
    Fault(
        "later_writers",
        "Fused rows do not build if a later write only has to wait for one of their buffers.",
        patches=(loops.none_if_unread,),
    ),
    # Patterns and decompositions.
    Fault(
        "patterns",
        "Pattern rewrites drop a dtype or a rounding, and take other products for attention.",
        config={"pattern_matcher": False},
    ),
    Fault(
        "neutral_constants",
        "Folding `x * 0` and `x + 0` loses NaN and the sign of zero.",
        config={"joint_graph_constant_folding": False},
    ),
    Fault(
        "sums_of_zeros",
        "A short sum does not begin at zero, so it keeps the sign of negative zeros.",
        spelled={_AVERAGES: reductions.from_zero},
        patches=(loops.adding_from_zero,),
    ),
    Fault(
        "overhanging_windows",
        "The gradient of an average is shared out wrongly where a window hangs over the edge.",
        eager={
            "avg_pool2d_backward avg_pool3d_backward": reductions.rounds_up,
            "avg_pool2d avg_pool3d": reductions.outgrows_image,
        },
    ),
    Fault(
        "zero_factors",
        "A term whose factor is zero is multiplied, so its NaN spreads. Eager never reads it.",
        eager={"addmm addmv addr addbmm baddbmm": arithmetic.has_zero_factor},
    ),
    Fault(
        "other_strides",
        "A decomposition may give other strides than the operator that it replaces.",
        spelled={
            "view.default _unsafe_view": lambda call: aten.reshape.default(*call.args),
            "lift_fresh_copy": lambda call: aten.clone.default(*call.args),
        },
    ),
    Fault(
        "complex_numbers",
        "No code is generated for complex numbers, and the lazy bits are ignored.",
        eager={ANY: arithmetic.is_complex},
        spelled={
            "_conj": lambda call: aten.conj_physical.default(*call.args),
            "_neg_view": lambda call: aten.neg.default(*call.args),
        },
    ),
    # Accuracy.
    Fault(
        "long_sums",
        "Float32 is added up in long runs, which drifts further than eager's tree of sums.",
        spelled={"sum.default sum.dim_IntList mean.default mean.dim": reductions.long_sum},
        patches=(loops.decomposing(reductions.TOTALS_IN_FLOAT64),),
    ),
    Fault(
        "cancelling_infinities",
        "Eager also leaves out the NaN that infinities of both signs make in a partial sum.",
        eager={"nansum": always},
    ),
    Fault(
        "overflowing_products",
        "Factors are multiplied in another order, so that an overflow may meet a zero.",
        eager={"prod": lambda call: call["self"].is_floating_point()},
    ),
    Fault(
        "variances",
        "A variance is taken in float32, and is 0 and not NaN with no degree of freedom.",
        eager={
            "var std": lambda call: (
                reductions.has_no_freedom(call)
                or reductions.is_one_number(call)
                or call["self"].dtype == torch.float64
            ),
            "var_mean std_mean": always,
        },
        spelled={
            "var std": reductions.spread_in_float64,
            "_native_batch_norm_legit_functional _native_batch_norm_legit.no_stats": (
                reductions.batch_norm
            ),
        },
    ),
    Fault(
        "narrow_floats",
        "Fused operators keep float32 between them, where eager rounds after each.",
        config={"emulate_precision_casts": True},
        patches=(loops.rounding_both_ways,),
    ),
    Fault(
        "converted_scalars",
        "A number is not rounded as eager rounds it, nor refused if it does not fit the dtype.",
        eager={f"{_FILLS} clamp clamp_min clamp_max": checks.has_number_out_of_range},
        spelled={"mul": arithmetic.by_unrounded_scalar},
    ),
    Fault(
        "unread_elements",
        "What eager leaves at zero, or never reads, is multiplied by zero, so NaN spreads.",
        eager={"grid_sampler_2d": always},
        spelled={"nll_loss_backward nll_loss2d_backward": reductions.gradient_at_labels},
    ),
    Fault(
        "infinite_gradients",
        "The gradient of a norm is grouped in another way, and is infinite where eager's is NaN.",
        eager={"native_layer_norm_backward": lambda call: call["input"].is_cpu},
    ),
    Fault(
        "small_arguments",
        "These are spelled with `exp`, `log` or `pow`, which goes wrong at or near zero.",
        spelled={"pow.Tensor_Scalar": arithmetic.power, "erf": arithmetic.error_function},
        patches=(
            loops.vectors_spelling("expm1", "{}.expm1()"),
            loops.vectors_spelling("atanh", "{}.atanh()"),
        ),
    ),
    Fault(
        "large_arguments",
        "Vector code or a decomposition overflows where eager's kernel stays finite.",
        eager={
            "sinh cosh asinh acosh": always,
            "round.decimals": lambda call: call["self"].dtype in arithmetic.NARROW_FLOATS,
            "pow.Tensor_Scalar": arithmetic.is_root_of_halves,
        },
        spelled={"addcmul addcdiv": arithmetic.scaled_first},
    ),
    Fault(
        "ranges",
        "Eager rounds the ends, the step and each run of a range to its dtype.",
        eager={
            "arange": grids.is_rounded_range,
            "linspace logspace range hann_window affine_grid_generator": always,
        },
    ),
    Fault(
        "resizing",
        "Coordinates are rounded in another way, so other pixels are read.",
        eager={
            grids.NEAREST: grids.is_rounded_scale,
            f"{grids.BLENDED} {grids.GRADIENTS}": always,
            "_adaptive_avg_pool2d": grids.has_symbolic_size,
        },
        spelled={grids.NEAREST: grids.by_indexing},
    ),
    Fault(
        "polynomials",
        "These recurrences lose accuracy when they are spelled another way.",
        eager={
            "special_hermite_polynomial_h special_hermite_polynomial_he": always,
            "special_laguerre_polynomial_l": always,
        },
    ),
    # Integers and division.
    Fault(
        "divisions",
        "A zero divisor kills the process, and floors and remainders are taken after rounding.",
        eager={_DIVISIONS: arithmetic.divides_unusual_types},
        spelled={_DIVISIONS: arithmetic.division},
    ),
    Fault(
        "overflow",
        "C++ and sympy assume that integers never overflow. Eager's wrap around.",
        flags=("-fwrapv",),
        patches=(
            loops.only_in_int64,
            loops.in_own_type,
        ),
    ),
    Fault(
        "arithmetic_on_sizes",
        "A symbolic size is rounded, divided or raised to a power in another way than by Python.",
        patches=(*numbers.PATCHES, loops.whole_powers, loops.rounding_once),
    ),
    Fault(
        "whole_zeros",
        "GCC 12 turns a cast to an integer and back into a rounding, which keeps the sign of zero.",
        flags=("-ftrapping-math",),
    ),
    Fault(
        "integer_results",
        "Products, powers and fused arithmetic give integers and bools another type.",
        eager={
            "mm bmm mv dot addmm addmv addr addbmm baddbmm": arithmetic.is_integral,
            "pow.Scalar": arithmetic.is_integral,
            "add index_add": arithmetic.scales_bools,
            "sum prod": lambda call: call["dtype"] == torch.bool,
        },
        patches=(loops.in_traced_dtype,),
    ),
    Fault(
        "compared_bools",
        "Code that compares or pads bools does not compile.",
        patches=(
            loops.comparing_masks_as_numbers,
            loops.with_one_mask_type,
            loops.unknown_for_bools,
        ),
    ),
    Fault(
        "bytes_of_bools",
        "A bool whose byte is neither 0 nor 1 is true in eager, and anything in C++.",
        patches=(
            loops.loading_a_bool_as_a_byte,
            loops.loading_bools_as_bytes,
            loops.viewing_bools_in_memory,
        ),
    ),
    # Checks.
    Fault(
        "bad_indices",
        "A negative index is wrapped around, and one whose result is unused is not looked at.",
        spelled={
            _INDEXED: checks.index_from_zero,
            "index_fill": checks.index_from_either_end,
            "index.Tensor": checks.advanced_indices,
            "embedding": checks.embedding,
            "_assert_scalar": checks.scalar_fact,
        },
        eager={
            "take put max_unpool2d max_unpool3d masked_scatter": always,
            "index_add": checks.has_misshapen_source,
        },
    ),
    Fault(
        "indexing_nothing",
        "Eager checks some indices into an empty tensor, and not others.",
        eager={f"{_INDEXED} index_fill index.Tensor index_put embedding": checks.has_empty_operand},
    ),
    Fault(
        "bad_targets",
        "The decomposition of a loss does not check its labels or probabilities.",
        spelled={"nll_loss_forward nll_loss2d_forward": checks.class_labels},
        eager={
            "binary_cross_entropy binary_cross_entropy_backward": always,
            "multi_margin_loss multilabel_margin_loss_forward": always,
        },
    ),
    Fault(
        "refused_decompositions",
        "Older versions' decompositions raise for operands that eager takes.",
        eager={
            "index_fill": lambda _: writes.INDEX_FILL_IS_NOT_FUNCTIONAL,
            "addcmul": arithmetic.scales_integers_by_a_float,
        },
    ),
    # Global settings.
    Fault(
        "unwritten_memory",
        "Under deterministic algorithms, eager fills the memory that `empty` gives.",
        eager={
            "empty empty_like empty_strided empty_permuted new_empty new_empty_strided": (
                lambda _: torch.are_deterministic_algorithms_enabled()
            )
        },
    ),
)
