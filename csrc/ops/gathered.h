// The updates of a batch whose rows have different adapters.
#pragma once

#include "isa/levels.h"
#include "operands.h"

namespace pyfact {

// One adapter's steps at one site of a model, as pyfact/calls/bank.py writes them.
// A factor is its offset among the adapter's values, or 0 for none.
// t[:, slot:] = act(x[:, start:] weight^T + bias)
struct DownRecord {
  std::int32_t start, span, slot, rank, weight, bias, activation;
};

// y[:, column:] += t[:, slot:] core weight + bias
struct UpRecord {
  std::int32_t column, width, slot, depth, rank, core, weight, bias;
};

template <class Record>
struct Records {
  const std::int32_t *table, *entry;
  PYFACT_INLINE const Record* begin() const { return reinterpret_cast<const Record*>(table + entry[0]); }
  PYFACT_INLINE const Record* end() const { return begin() + entry[1]; }
};

// Shares of the rows that have one adapter.
struct Run {
  const std::int32_t* table;
  const float* values;
  Index begin, end;
  PYFACT_INLINE Records<DownRecord> downs(Index site) const { return {table, table + 4 * site}; }
  PYFACT_INLINE Records<UpRecord> ups(Index site) const { return {table, table + 4 * site + 2}; }
};

struct Site {
  Index number, column;
};

// A mixed batch at sites that read one x. Each site has `depth` columns of t.
struct Gathered {
  const Run* runs;
  Index run_count, rows_per_share;
  const Site* sites;
  Index site_count, depth;
  Matrix t;
};

PYFACT_KERNEL(shrink, const Prologue&, const Gathered&, const GemmInput&)

}  // namespace pyfact
