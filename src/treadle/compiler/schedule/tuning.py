"""The cost model's numbers: every estimate and threshold by which a CPU program is planned.

None of them changes what a program computes, beyond the order of a sum. They only rank choices, and
are rarely off by more than twice. Costs are in cycles of one core. They were fitted on one
processor, an AMD Zen 5, and they interact, so time every benchmark after changing one.
"""

from treadle.core import primitives as p

# Arithmetic, for each vector.

INSTRUCTION_CYCLES = 0.5  # Two pipes each take one simple instruction in a cycle.
SLOW_CYCLES: dict[type[p.Primitive], float] = {
    p.Divide: 4,
    p.Sqrt: 6,
    p.Exp: 8,
    p.Expm1: 10,
    p.Log: 10,
    p.Log1p: 12,
    p.Tanh: 10,
    p.Erf: 14,
    p.Sin: 14,
    p.Cos: 14,
    p.Atan2: 20,
    p.Power: 40,
    p.Fmod: 40,
    p.FloorDivide: 60,
}
ADD_LATENCY = 4  # Before a sum can take its next term.
LOOKUP_CYCLES = 2  # To check and scale a computed position.
ACROSS_LANES_CYCLES = 1.5  # For each halving, when a vector's lanes are combined.

# Accesses to memory that is in L1.

SCALAR_LOAD_CYCLES = 0.5  # Also to load one value into every lane.
VECTOR_LOAD_CYCLES = 0.7
ALTERNATE_LOAD_CYCLES = 4.5  # For every other element: two unaligned loads and a shuffle.
GATHER_CYCLES = 4.0  # For each lane.
STORE_COST = 2  # In loads.
LOAD_INTERFERENCE = 1 / 8  # The part of a load's time that does not overlap with arithmetic.
SCATTER_CYCLES = 3  # For each element that is written against its buffer's layout.
TRANSPOSE_CYCLES = 4  # For each vector.

# Control.

CALL_CYCLES = 20
MAP_TRIP_CYCLES = 1  # For each block of a loop that sums nothing.
SUM_TRIP_CYCLES = 0.5
SUM_SETUP_CYCLES = 8  # To enter and leave the loops of one block of sums.
BOUNDS_CHECK_CYCLES = 3  # For a branch that skips an empty slot.
RESCAN_CYCLES = 12  # For each index that an owner of rows reads, mostly mispredicted branches.
REMAINDER_PENALTY = 0.025  # A loop's last block is a second copy of its code, to be compiled.

# Caches and memory. Rates are in bytes for each cycle.

CACHED_RATE_PER_LANE = 4  # From a core's own caches.
TRADED_RATE = 4  # From another core's caches.
FETCH_RATE = 16  # From the shared cache, when nothing overlaps with the fetching.
STREAM_RATE = 32  # From the shared cache, while the core computes.
MEMORY_RATE = 4
LEAST_SHARED_CACHE_BYTES = 16 << 20
SHARED_CACHE_BYTES_PER_THREAD = 3 << 20
RESIDENT_SHARE_OF_L2 = 1 / 8  # A buffer up to this size is still there when it is next used.
SMALL_SHARE_OF_L1 = 1 / 8  # A buffer up to this size costs next to nothing to copy or fetch.
USABLE_SHARE_OF_L1 = 2 / 3  # What a loop can keep there, beside the data that passes through.
USABLE_SHARE_OF_L2 = 3 / 4
SPILLING_MULTIPLE_OF_L2 = 1.5  # One tile of a buffer that is larger goes out and comes back.
LARGE_TABLE_MULTIPLE_OF_L2 = 4  # The rows of a larger table are prefetched, and seldom copied.
LOOKUPS_PER_MISS = 3  # Many are empty slots, or popular rows that are still in cache.
NEW_RUN_CYCLES = 20  # To start on a run of memory that no prefetcher saw coming.
SHORTEST_RUN_BYTES = 256  # Narrower strips of a matrix waste cache lines and prefetches.
LINES_AHEAD = 128  # How far ahead the rows of a table are prefetched.
MOST_LINES_AHEAD = 384  # More would leave L1 again before they are used.
FEWEST_PREFETCHED_LINES = 4  # Of a row, if most rows belong to other tiles.
LOOP_MULTIPLE_OF_PREFETCH = 4  # A loop is this much longer than the distance that it looks ahead.
UPDATE_AHEAD_BYTES = 1024  # How far ahead a loop claims the memory that it updates in place.
SHORTEST_MEMSET_BYTES = 1 << 16  # The C library clears long runs without first fetching them.

# Threads.

BARRIER_CYCLES = 2_000
CONTENDED_LINE_CYCLES = 200
SMALLEST_CHUNK_CYCLES = 12_000  # Less work than this is not worth moving to another core.
SMALL_STEP_CYCLES = 400_000  # Below this, one thread may beat several that trade cache lines.
OWNER_EFFICIENCY = 0.7  # Some owners' rows of a table are far more popular than others'.
STRIP_EFFICIENCY = 0.99  # Rows win a tie against strips of columns.
SHORTEST_SHARED_RUN = 128  # Rows of one thread that may lie next to those of another.
LARGEST_RECOMPUTED_SHARE_OF_L2 = 1 / 2  # Of a value that each worker computes for itself.

# Tiles.

USUAL_TILE = 64  # Enough rows to repay loading a weight, or adding into its gradient.
SHORTEST_EVEN_TILE = 49  # It is worth having this few rows, for there to be no short last tile.
LEAST_ROW_BYTES = 4
VECTOR_OF_ROWS_MULTIPLE_OF_L2 = 2  # Rows so large that a vector of them takes more go singly.
WORK_PER_RESCAN = 8  # Tiles grow until owners work this much longer than they read indices.
WELL_REUSED = 16  # A weight that each row reads this often stays in cache while it does.
BETTER_TILING = 0.93  # Another size of tile must shorten the longest chunk to this part.
FEWEST_EVEN_VECTORS = 0.5  # Of rows, in a tile that is evened out.
WINDOWED_SHARE = 0.5  # Of a region's work, for its tiles to be tried without padding.
PACKED_ROW_COST = 1.05  # Loads then straddle cache lines.
PACKED_TILE_VECTORS = 0.1  # What such a tile costs beyond its rows, as pooling wastes some lanes.
LONGEST_PACKED_TILE = 2  # In vectors.

# Sinks.

COPY_PASSES = 2.0  # A copy of a sink is written, and read again for the total.
OPERAND_PASSES = 3  # Operands that are kept for a later region are written, and read twice.
COPIES_MULTIPLE_OF_SHARED_CACHE = 2  # The most that all copies of a sink may take.
MOST_COPIES_WRITTEN_OUT = 4  # The sum of more copies is a loop, and fuses with nothing.

# Layouts.

CONFLICT_BYTES = 2048  # Lines this far apart fall into the same few cache sets.
MOST_PADDING = 1.4  # Rows are padded to whole cache lines, if they grow no more than this.
SHORTEST_PADDED_LINES = 1  # Shorter rows are padded only where windows revisit them.
MOST_UNPADDED_PASSES = 8  # Over a gradient whose rows are as long as its parameter's.
REPACKING_REUSE = 32  # How often a badly strided matrix must be read, to repay a tidy copy.

# Register blocks.

MOST_UNROLLED_OPERATIONS = 96
MOST_UNROLLED_LOOPS = 2  # Beside the one across the lanes.
LONGEST_BLOCK = 12
RAGGED_BLOCKS = (2, 3, 4, 6, 8, 12)  # Those that are tried even if they leave a remainder.
MOST_PLAIN_ACCUMULATORS = 8  # For a sum that is not of products.
SPARE_REGISTERS = 2
UNROLLING = ((6, 2),)  # A loop with at most so many operations takes so many vectors.
CHECKED_UNROLLING = ((8, 8), (16, 2))  # More vectors share each check of a position.
WHOLE_ROW_FROM = 8  # A loop that may take so many vectors takes a table's whole row instead,
WHOLE_ROW_SHARE = 3 / 4  # if that needs no more of the registers than this.
LONGEST_WRITTEN_OUT_SUM = 4  # Such as a pooling window.
MOST_WRITTEN_OUT_SUMS = 2
NARROWEST_TABLE_STRIP = 4  # In vectors.
LONGEST_RUNNING_SUM = 512  # A longer sum of products goes in blocks, to keep its rounding small.

# Kernels that take so little of a step's time that they are written with less code.

MOST_COMPACT_ACCUMULATORS = 4
LARGEST_COMPACT_SHARE = 0.02  # Of the step, that one such kernel takes.
COMPACT_LOSS = 0.005  # Of the step, that all of them together may add.

# Rows that each pick one of a few matrices.

FEWEST_ROWS_IN_GROUP = 3  # On average, for it to be worth grouping them by their matrix.
MOST_GROUPED = 512  # Their list is on the stack.
LONGEST_GROUP_BLOCK = 4  # On average, nearly half of a group's last block is wasted.
LISTING_CYCLES = 1.5  # To look at one row for one matrix.

# Tiles that own some rows of a table.

FEWEST_SIFTING_OWNERS = 6  # Then an owner lists its own indices, before it does anything with them.
LISTED_INDICES = 256  # Of a tile's own, at a time.
INDICES_AHEAD = 12  # How far ahead in that list rows are prefetched.
LONGEST_SIFTED_ROW = 8  # In vectors. Beside longer rows, a branch for each costs little.

# Scatters that sort their indices.

SHORTEST_SORTED_ROW = 32  # In vectors. Shorter rows do not repay the sorting.
FEWEST_SORTED_PER_ROW = 4  # Indices for each row of the table. With fewer, too few are equal.
SORTED_TILE = 256  # A longer tile has more equal indices, but a strip of it must stay in L2.
MOST_SORTED_INDICES = 1 << 16  # More come from a tile that is too large to stay in cache.
SORTED_STRIP = 8  # In vectors.
SORTED_ROWS_AHEAD = 4  # How far ahead the table's rows are prefetched.

# How much is searched.

CANDIDATE_AXES = 3
CANDIDATE_COVERAGE = 0.8  # Of the best axis's work, that another must cover to be tried.
GOOD_ENOUGH = 1.05  # A plan that takes this multiple of the least possible time ends the search.
GOOD_ENOUGH_IF_SHORT = 1.3  # Barriers and trading keep a short step further from that time.
SHORT_STEP_CYCLES = 1_200_000
MEMORY_BOUND = 2  # One that takes this multiple of a good enough one widens the search.
WIDEST_AXES = 2  # Of those that the most nests share.
MOST_TILE_SIZES = 32  # Past these, one more vector of rows makes no difference.
STARTING_LANE_AXES = 3
GOOD_ENOUGH_LANES = 1.002  # Like GOOD_ENOUGH, for a choice of lanes.
WELL_VECTORISED_CYCLES = (
    0.5  # For each point. A nest that is this quick is not tried without lanes.
)
LANE_SWEEPS = 3
MOST_FUSED_EXPRESSIONS = 96
MOST_FUSION_PARTNERS = 4  # How many earlier users of a buffer are tried.
