// A ragged batch and its block table, shared by host and device.
#pragma once

namespace kiln {

struct PagedBatch {
  const int* q_starts;
  const int* page_ids;
  long long table_row_words;
  int table_entry_words;  // 2 for int64 page ids, of which the low word is read
  int requests;
};

}  // namespace kiln
