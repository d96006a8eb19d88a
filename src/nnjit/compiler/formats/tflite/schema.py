"""The numbers that the TFLite and Circle schemas give to operators, types and options."""

from __future__ import annotations

from typing import NamedTuple

_BUILTINS = """
    ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE EMBEDDING_LOOKUP
    FLOOR FULLY_CONNECTED HASHTABLE_LOOKUP L2_NORMALIZATION L2_POOL_2D LOCAL_RESPONSE_NORMALIZATION
    LOGISTIC LSH_PROJECTION LSTM MAX_POOL_2D MUL RELU RELU_N1_TO_1 RELU6 RESHAPE RESIZE_BILINEAR RNN
    SOFTMAX SPACE_TO_DEPTH SVDF TANH CONCAT_EMBEDDINGS SKIP_GRAM CALL CUSTOM EMBEDDING_LOOKUP_SPARSE PAD
    UNIDIRECTIONAL_SEQUENCE_RNN GATHER BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND TRANSPOSE MEAN SUB DIV SQUEEZE
    UNIDIRECTIONAL_SEQUENCE_LSTM STRIDED_SLICE BIDIRECTIONAL_SEQUENCE_RNN EXP TOPK_V2 SPLIT LOG_SOFTMAX
    DELEGATE BIDIRECTIONAL_SEQUENCE_LSTM CAST PRELU MAXIMUM ARG_MAX MINIMUM LESS NEG PADV2 GREATER
    GREATER_EQUAL LESS_EQUAL SELECT SLICE SIN TRANSPOSE_CONV SPARSE_TO_DENSE TILE EXPAND_DIMS EQUAL
    NOT_EQUAL LOG SUM SQRT RSQRT SHAPE POW ARG_MIN FAKE_QUANT REDUCE_PROD REDUCE_MAX PACK LOGICAL_OR
    ONE_HOT LOGICAL_AND LOGICAL_NOT UNPACK REDUCE_MIN FLOOR_DIV REDUCE_ANY SQUARE ZEROS_LIKE FILL
    FLOOR_MOD RANGE RESIZE_NEAREST_NEIGHBOR LEAKY_RELU SQUARED_DIFFERENCE MIRROR_PAD ABS SPLIT_V UNIQUE
    CEIL REVERSE_V2 ADD_N GATHER_ND COS WHERE RANK ELU REVERSE_SEQUENCE MATRIX_DIAG QUANTIZE
    MATRIX_SET_DIAG ROUND HARD_SWISH IF WHILE NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND
    SELECT_V2 DENSIFY SEGMENT_SUM BATCH_MATMUL PLACEHOLDER_FOR_GREATER_OP_CODES CUMSUM CALL_ONCE
    BROADCAST_TO RFFT2D CONV_3D IMAG REAL COMPLEX_ABS HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT
    HASHTABLE_SIZE REDUCE_ALL CONV_3D_TRANSPOSE VAR_HANDLE READ_VARIABLE ASSIGN_VARIABLE BROADCAST_ARGS
    RANDOM_STANDARD_NORMAL BUCKETIZE RANDOM_UNIFORM MULTINOMIAL GELU DYNAMIC_UPDATE_SLICE RELU_0_TO_1
    UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_SUM ATAN2 UNSORTED_SEGMENT_MIN SIGN
    BITCAST BITWISE_XOR RIGHT_SHIFT STABLEHLO_LOGISTIC STABLEHLO_ADD STABLEHLO_DIVIDE STABLEHLO_MULTIPLY
    STABLEHLO_MAXIMUM STABLEHLO_RESHAPE STABLEHLO_CLAMP STABLEHLO_CONCATENATE STABLEHLO_BROADCAST_IN_DIM
    STABLEHLO_CONVOLUTION STABLEHLO_SLICE STABLEHLO_CUSTOM_CALL STABLEHLO_REDUCE STABLEHLO_ABS
    STABLEHLO_AND STABLEHLO_COSINE STABLEHLO_EXPONENTIAL STABLEHLO_FLOOR STABLEHLO_LOG STABLEHLO_MINIMUM
    STABLEHLO_NEGATE STABLEHLO_OR STABLEHLO_POWER STABLEHLO_REMAINDER STABLEHLO_RSQRT STABLEHLO_SELECT
    STABLEHLO_SUBTRACT STABLEHLO_TANH STABLEHLO_SCATTER STABLEHLO_COMPARE STABLEHLO_CONVERT
    STABLEHLO_DYNAMIC_SLICE STABLEHLO_DYNAMIC_UPDATE_SLICE STABLEHLO_PAD STABLEHLO_IOTA
    STABLEHLO_DOT_GENERAL STABLEHLO_REDUCE_WINDOW STABLEHLO_SORT STABLEHLO_WHILE STABLEHLO_GATHER
    STABLEHLO_TRANSPOSE DILATE STABLEHLO_RNG_BIT_GENERATOR REDUCE_WINDOW STABLEHLO_COMPOSITE
    STABLEHLO_SHIFT_LEFT STABLEHLO_CBRT STABLEHLO_CASE
"""
_CIRCLE_BUILTINS = "INSTANCE_NORM BCQ_FULLY_CONNECTED BCQ_GATHER GRU RMS_NORM ROPE RUN_MODEL ATTENTION"

OPERATORS = dict(enumerate(_BUILTINS.split()))
CIRCLE_OPERATORS = OPERATORS | {-2 - i: name for i, name in enumerate(_CIRCLE_BUILTINS.split())}

_TYPES = """
    float32 float16 int32 uint8 int64 string bool int16 complex64 int8 float64 complex128 uint64 resource
    variant uint32 uint16 int4 bfloat16 int2 uint4 float8_e4m3fn float8_e5m2
"""
_CIRCLE_TYPES = "uint4 GGML_Q4_0 GGML_Q4_1 GGML_Q8_0 GGML_Q8_1 MXFP4 MXINT8"

TYPES = dict(enumerate(_TYPES.split()))
CIRCLE_TYPES = TYPES | {-1 - i: name for i, name in enumerate(_CIRCLE_TYPES.split())}

_ACTIVATIONS = ("NONE", "RELU", "RELU_N1_TO_1", "RELU6", "TANH", "SIGN_BIT")

ENUMS = {
    "padding": ("SAME", "VALID"),
    "activation": _ACTIVATIONS,
    "cell_activation": _ACTIVATIONS,
    "mirror": ("reflect", "symmetric"),
    "combiner": ("SUM", "MEAN", "SQRTN"),
    "algorithm": ("DEFAULT", "PHILOX", "THREEFRY"),
    "projection": ("UNKNOWN", "SPARSE", "DENSE"),
    "reduction": ("UNSUPPORTED", "add", "mul", "min", "max", "min", "max"),  # The last two are of booleans.
}
"""The options whose numbers stand for names."""


class Option(NamedTuple):
    name: str
    slot: int
    code: str
    """As in the `struct` module; also "[i]" for a vector of "i", and "s" for a string."""
    default: int


class Options(NamedTuple):
    tag: int
    """The table's number in the union of options; in the second union, that plus `SECOND_UNION`."""
    fields: tuple[Option, ...]


SECOND_UNION = 256

# Fields are in slot order, as name:code=default. The code is "i" unless stated, and "_" skips a slot.
_STRIDES = "padding:b stride_w stride_h"
_LSTM = "cell_activation:b cell_clip:f proj_clip:f"
_TABLES = {
    "CONV_2D": (1, f"{_STRIDES} activation:b dilation_w=1 dilation_h=1"),
    "DEPTHWISE_CONV_2D": (2, f"{_STRIDES} _ activation:b dilation_w=1 dilation_h=1"),
    "LSH_PROJECTION": (4, "projection:b"),
    "AVERAGE_POOL_2D L2_POOL_2D MAX_POOL_2D": (5, f"{_STRIDES} filter_w filter_h activation:b"),
    "SVDF": (6, "rank cell_activation:b"),
    "RNN": (7, "cell_activation:b"),
    "FULLY_CONNECTED": (8, "activation:b weights_format:b keep_num_dims:? _ _ quant_spec:[B]"),
    "SOFTMAX": (9, "beta:f"),
    "CONCATENATION": (10, "axis activation:b"),
    "ADD": (11, "activation:b"),
    "L2_NORMALIZATION": (12, "activation:b"),
    "LOCAL_RESPONSE_NORMALIZATION": (13, "radius bias:f alpha:f beta:f"),
    "LSTM": (14, f"{_LSTM} kernel_type:b"),
    "RESIZE_BILINEAR": (15, "_ _ align_corners:? half_pixel_centers:?"),
    "RESHAPE": (17, "new_shape:[i]"),
    "SKIP_GRAM": (18, "ngram_size max_skip_size include_all_ngrams:?"),
    "SPACE_TO_DEPTH": (19, "block_size"),
    "EMBEDDING_LOOKUP_SPARSE": (20, "combiner:b"),
    "MUL": (21, "activation:b"),
    "GATHER": (23, "axis batch_dims"),
    "MEAN REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD SUM": (27, "keep_dims:?"),
    "SUB": (28, "activation:b"),
    "DIV": (29, "activation:b"),
    "SQUEEZE": (30, "squeeze_dims:[i]"),
    "UNIDIRECTIONAL_SEQUENCE_RNN": (31, "time_major:? cell_activation:b"),
    "STRIDED_SLICE": (32, "begin_mask end_mask ellipsis_mask new_axis_mask shrink_axis_mask offset:?"),
    "TRANSPOSE_CONV": (49, f"{_STRIDES} activation:b"),
    "FAKE_QUANT": (58, "low:f high:f num_bits narrow_range:?"),
    "PACK": (59, "_ axis"),
    "ONE_HOT": (61, "axis"),
    "UNPACK": (64, "_ axis"),
    "BIDIRECTIONAL_SEQUENCE_LSTM": (69, f"{_LSTM} merge_outputs:? time_major:?=1"),
    "BIDIRECTIONAL_SEQUENCE_RNN": (70, "time_major:? cell_activation:b merge_outputs:?"),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": (71, f"{_LSTM} time_major:?"),
    "RESIZE_NEAREST_NEIGHBOR": (74, "align_corners:? half_pixel_centers:?"),
    "LEAKY_RELU": (75, "alpha:f"),
    "MIRROR_PAD": (77, "mirror:b"),
    "REVERSE_SEQUENCE": (87, "seq_dim batch_dim"),
    "IF": (92, "then_subgraph else_subgraph"),
    "WHILE": (93, "cond_subgraph body_subgraph"),
    "DEPTH_TO_SPACE": (94, "block_size"),
    "BATCH_MATMUL": (101, "adj_x:? adj_y:?"),
    "CUMSUM": (102, "exclusive:? reverse:?"),
    "CALL_ONCE": (103, "init_subgraph"),
    "CONV_3D CONV_3D_TRANSPOSE": (
        106,
        "padding:b stride_d stride_w stride_h activation:b dilation_d=1 dilation_w=1 dilation_h=1",
    ),
    "HASHTABLE": (107, "table_id"),
    "VAR_HANDLE": (111, "container:s shared_name:s"),
    "MULTINOMIAL RANDOM_STANDARD_NORMAL RANDOM_UNIFORM": (114, "seed seed2"),  # LiteRT reads 32 bits of 64.
    "BUCKETIZE": (115, "boundaries:[f]"),
    "GELU": (116, "approximate:?"),
    "ROPE": (249, "mode"),
    "RMS_NORM": (250, "epsilon:f"),
    "INSTANCE_NORM": (254, "epsilon:f activation:b"),
    "STABLEHLO_SCATTER": (
        SECOND_UNION + 7,
        "_ window_axes:[q] collapsed_axes:[q] indexed_axes:[q] vector_axis:q _ combining_subgraph",
    ),
    "STABLEHLO_PAD": (SECOND_UNION + 10, "before:[q] after:[q] between:[q]"),
    "STABLEHLO_REDUCE_WINDOW": (
        SECOND_UNION + 13,
        "kernel:[q] strides:[q] base_dilations:[q] dilations:[q] amounts:[q] combining_subgraph",
    ),
    "STABLEHLO_GATHER": (
        SECOND_UNION + 16,
        "window_axes:[q] collapsed_axes:[q] indexed_axes:[q] vector_axis:q slice_sizes:[q]",
    ),
    "STABLEHLO_RNG_BIT_GENERATOR": (SECOND_UNION + 19, "algorithm:b"),
    "REDUCE_WINDOW": (SECOND_UNION + 20, "reduction"),
    "STABLEHLO_COMPOSITE": (SECOND_UNION + 21, "_ decomposition_subgraph"),
    "STABLEHLO_CASE": (SECOND_UNION + 23, "branch_subgraphs:[i]"),
}


def _option(slot: int, field: str) -> Option:
    typed, _, default = field.partition("=")
    name, _, code = typed.partition(":")
    return Option(name, slot, code or "i", int(default or 0))


OPTIONS = {
    operator: Options(tag, tuple(_option(*field) for field in enumerate(fields.split()) if field[1] != "_"))
    for operators, (tag, fields) in _TABLES.items()
    for operator in operators.split()
}
