"""The sizes past which blasplan refuses, and the bounds on its own scratch."""

MAX_RANK = 32
MAX_EXTENT = 2**31 - 1  # cuBLASLt counts rows, columns and batches in int32
MAX_BATCH = 2**31 - 1
MAX_GROUPS = 8192  # of a ragged product
MAX_LIST = 1 << 20  # products in one call of `grouped_matmul`
MAX_BYTES = 2**48  # that one array spans
MAX_SIDE = 32  # of the matrices that the `small` kernel is made for
# It also takes longer rows, if one thread has the registers for a whole row of the result.
MAX_LONG_ROW, MAX_LONG_ROW_COLUMNS = 128, 8
# Past this K, a float32 sum that is neither split nor promoted loses digits that torch keeps.
MAX_UNSPLIT_K = 1 << 16

# Of an epilogue function. One that an extension derives, such as a gradient, may be longer.
MAX_OPERATIONS, MAX_DERIVED_OPERATIONS = 256, 2048
MAX_EXTRAS, MAX_RESULTS = 16, 8  # its `epilogue_args`, and the arrays that it returns
MAX_TOPK = 32

# Pointers are told apart up to this alignment, which is all that the fastest kernels ask for.
ALIGNMENT = 16
SCRATCH_ALIGNMENT = 256  # cuBLASLt enforces this for its workspace

LIBRARY_WORKSPACE = 32 << 20  # what NVIDIA recommends for cuBLASLt on Hopper and later
CHUNK_BYTES = 256 << 20  # copies and intermediates larger than this are made in chunks
# The gradient of a product that an epilogue function reduces is made in pieces of these sizes.
LEAST_PIECE_BYTES, PIECE_BYTES = CHUNK_BYTES // 8, CHUNK_BYTES // 2
EINSUM_BYTES = 3 * CHUNK_BYTES  # an einsum with more in its intermediates is done in slices
RETAINED_BYTES = 512 << 20  # idle scratch beyond this goes back to the driver
