// The tensors from which a row gather learns its indices.
#pragma once

#include <kiln/row_gather.h>

#include <random>

#include "ops/row_gather/descriptor.h"
#include "reference/host_tensor.h"
#include "reference/ngram_hash.h"

namespace kiln::reference {

// A row's "tokens", and its "options", which are named as the members below.
struct RowGatherWorkload {
  int tokens = 0;

  int table_mib = 0;  // 64
  // Of a batch with n-grams. -1, the default: each token is a request, and there are no q_starts.
  int requests = 0;
  // Of an FP8 table: "table", the default, and "host" have one on the GPU or the CPU. "e8m0" has
  // one for each 32 values, "element" for each 16 and "float" for each row. Or "none".
  std::string scales;
  bool history = false;  // true
  bool on_gpu = false;   // the table and its scales are not in host memory
  // The table is a shard. Some tokens are negative, the pad token or of no request.
  bool ragged = false;
  bool strided = false;  // everything has gaps, and ids are int64
};

class Lookups {
 public:
  // The whole table, of which a shard may be read, has `indices` rows.
  Lookups(const row_gather::Descriptor& descriptor, RowGatherWorkload workload, Index indices);

  // Returns the indices that the new contents stand for: [tokens, heads], compact.
  std::vector<std::int64_t> redraw(std::mt19937_64& random, CUstream stream);

  // After the first draw.
  void describe(kiln_row_gather_args& args) const;

 private:
  using Ids = std::vector<std::int64_t>;

  Ids draw_indices(std::mt19937_64& random, CUstream stream);
  Ids draw_ngrams(std::mt19937_64& random, CUstream stream);
  void draw_hash(std::mt19937_64& random, CUstream stream);
  std::vector<int> draw_starts(std::mt19937_64& random, CUstream stream);
  Ids draw_tokens(Index count, std::mt19937_64& random) const;
  void install(UploadedTensor& tensor, const Ids& values, const Ids& shape, CUstream stream) const;

  row_gather::Descriptor descriptor_;
  RowGatherWorkload workload_;
  Index indices_;
  NgramHash hash_;
  UploadedTensor given_indices_, token_ids_, history_, q_starts_;
  UploadedTensor multipliers_, head_sizes_, head_offsets_;
};

}  // namespace kiln::reference
