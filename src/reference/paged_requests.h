// Requests whose pages are listed in a block table, for the families that take no other form.
#pragma once

#include <random>
#include <vector>

#include "reference/attention_batch.h"
#include "reference/host_tensor.h"

namespace kiln::reference {

class PagedRequests {
 public:
  PagedRequests(int page_tokens, const AttentionWorkload& workload)
      : pool_({.page_size = page_tokens}, workload), int64_table_(workload.int64_table) {}

  // The tensors keep their addresses and shapes.
  void install(const std::vector<Request>& requests, std::mt19937_64& random, CUstream stream) {
    batch_ = pool_.place(requests, random);
    q_starts_.assign(batch_.q_starts, stream);
    kv_lens_.assign(batch_.kv_lens, stream);
    if (int64_table_) {
      install_table<std::int64_t>(stream);
    } else {
      install_table<int>(stream);
    }
  }

  [[nodiscard]] const KvPool& pool() const { return pool_; }
  [[nodiscard]] const PlacedBatch& batch() const { return batch_; }
  [[nodiscard]] const DLTensor* q_starts() const { return q_starts_.get(); }
  [[nodiscard]] const DLTensor* kv_lens() const { return kv_lens_.get(); }
  [[nodiscard]] const DLTensor* block_table() const { return block_table_.get(); }

 private:
  template <typename T>
  void install_table(CUstream stream) {
    block_table_.assign(HostTensor<T>{{batch_.block_table.begin(), batch_.block_table.end()},
                                      {std::ssize(batch_.requests), pool_.max_pages()},
                                      {pool_.table_stride(), 1}},
                        stream);
  }

  KvPool pool_;
  bool int64_table_;
  PlacedBatch batch_;
  UploadedTensor q_starts_, kv_lens_, block_table_;
};

}  // namespace kiln::reference
