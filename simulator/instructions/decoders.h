// Each decoder turns a statement into its action, or into an empty one if that form is not simulated.
#pragma once

#include "statement.h"

namespace simulator {

// arithmetic.cpp
Action float_arithmetic(const Statement& s);
Action integer_arithmetic(const Statement& s);

// comparisons.cpp
Action comparison(const Statement& s);

// conversions.cpp
Action conversion(const Statement& s);

// moves.cpp
Action move(const Statement& s);
Action select_by_predicate(const Statement& s);
Action shuffle(const Statement& s);
Action permute_bytes(const Statement& s);
Action funnel_shift(const Statement& s);
Action insert_bits(const Statement& s);

// loads_and_stores.cpp
Action load_or_store(const Statement& s);
Action load_or_store_matrices(const Statement& s);
Action async_copy(const Statement& s);

// tma.cpp
Action bulk_copy(const Statement& s);

// synchronization.cpp
Action named_barrier(const Statement& s);
Action mbarrier(const Statement& s);
Action grid_dependency(const Statement& s);
Action set_register_budget(const Statement& s);

// tensor_cores.cpp
Action mma(const Statement& s);
Action wgmma(const Statement& s);

}  // namespace simulator
