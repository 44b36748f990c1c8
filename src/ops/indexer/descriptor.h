#pragma once

#include "render/kernel_spec.h"
#include "support/json.h"

namespace kiln::indexer {

struct Descriptor {
  ElementType dtype = ElementType::kBf16;
  Format kv_format = Format::kElement;  // of queries and keys alike
  int q_heads = 0;
  int head_dim = 0;
  int page_size = 0;        // in keys
  int key_tokens = 0;       // pooled into one key
  bool open_block = false;  // a last column, of +infinity, stands for the tokens not yet pooled
  int sparse_block = 0;     // keys whose best product is a head's score; 0: heads are summed
  int local_blocks = 0;     // the last that a query sees, which score +infinity

  [[nodiscard]] bool by_block() const { return sparse_block > 0; }
  [[nodiscard]] bool fp8() const { return kv_format != Format::kElement; }
  [[nodiscard]] int column_keys() const { return by_block() ? sparse_block : 1; }
  [[nodiscard]] int score_heads() const { return by_block() ? q_heads : 1; }
  [[nodiscard]] int row_bytes() const { return head_dim * (fp8() ? 1 : 2); }
};

Descriptor parse_descriptor(const Json& json);
Json canonical_json(const Descriptor& descriptor);

}  // namespace kiln::indexer
