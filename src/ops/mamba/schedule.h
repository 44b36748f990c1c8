// Which kernels a batch needs, and how the scan cuts its rows.
#pragma once

#include "ops/mamba/tiles.h"

namespace kiln::mamba {

struct Schedule {
  int longest_stepped = 0;  // 0: the step kernel is not launched
  int spans = 0;            // 0: nor is the scan
  int span_tokens = 0;
  bool cuts_requests = false;

  [[nodiscard]] int summaries() const { return cuts_requests ? spans - 1 : 0; }
};

// `batch` has a token and a request. `max_q_len` is the run's hint.
Schedule schedule_for(const Descriptor& descriptor, const Tiles& tiles, const Limits& batch,
                      int max_q_len, int sm_count);

// No schedule of so many tokens has more. It never falls as they grow.
int most_summaries(const Descriptor& descriptor, std::int64_t tokens);

}  // namespace kiln::mamba
