#include "reference/mla_inputs.h"

#include <algorithm>

#include "reference/compare.cuh"

namespace kiln::reference {
namespace {

// The order of MlaInputs::kernels().
enum KernelIndex : std::uint8_t { kFill, kScore, kAttend, kNorm };

// The most scores that the reference holds at once, unless one token has more.
constexpr Index kScoresAtOnce = Index{1} << 26;

// A query's first rope element. Its product with the key's shifts the score.
float query_lead(bool negative) { return negative ? 1024 : 16; }

}  // namespace

Strided mla_token_layout(const std::string& name, Index tokens, Index heads, Index width) {
  if (name == "transposed") return {tokens, heads, width, width, tokens * width};
  const Index head_stride = name == "fused"     ? kMlaValueDim + kMlaRopeDim
                            : name == "strided" ? width + kVectorLength
                                                : width;
  const Index token_gap = name == "strided" ? 3 * kVectorLength : 0;
  return {tokens, heads, width, heads * head_stride + token_gap, head_stride};
}

TensorView mla_token_view(const DeviceBuffer& buffer, ElementType element, const Strided& layout) {
  return {buffer.data(),
          current_device(),
          dtype_of(element),
          {layout.rows, layout.groups, layout.width},
          {layout.row_stride, layout.group_stride, 1},
          layout.first};
}

MlaInputs::MlaInputs(const mla::Descriptor& descriptor, const MlaWorkload& workload,
                     const KernelLoader& load)
    : descriptor_(descriptor),
      workload_(workload),
      pool_(mla_pool(descriptor, workload)),
      cache_(descriptor, workload, mla_pages(descriptor, pool_), load) {
  for (const KernelSpec& spec : kernels(descriptor)) kernels_.push_back(load(spec));

  const Index tokens = workload.limits().max_tokens;
  q_latent_layout_ =
      mla_token_layout(workload.q_layout, tokens, descriptor.q_heads, descriptor.latent_dim);
  q_rope_layout_ = mla_token_layout(workload.q_layout, tokens, descriptor.q_heads, kMlaRopeDim);
  q_rope_layout_.first =
      workload.q_layout == "fused" ? descriptor.latent_dim : end_of(q_latent_layout_);
  q_ = allocate<Bits>(end_of(q_rope_layout_));
  q_latent_ = mla_token_view(q_, descriptor.dtype, q_latent_layout_);
  q_rope_ = mla_token_view(q_, descriptor.dtype, q_rope_layout_);

  if (descriptor.extra_top_k > 0) {
    extra_.emplace(descriptor, workload, mla_extra_pages(descriptor, workload, pool_), load);
  }
}

std::vector<KernelSpec> MlaInputs::kernels(const mla::Descriptor& descriptor) {
  const std::vector<Constant> storage = {{"kKvFormat", static_cast<int>(descriptor.kv_format)},
                                         {"kGroupScales", descriptor.group_scales}};
  std::vector<KernelSpec> specs = {kernel_spec("fill", descriptor.dtype),
                                   kernel_spec("mla_score", descriptor.dtype, storage),
                                   kernel_spec("mla_attend", descriptor.dtype, storage)};
  if (descriptor.q_norm) specs.push_back(kernel_spec("mla_norm", descriptor.dtype));
  return specs;
}

void MlaInputs::install(const std::vector<Request>& requests, std::mt19937_64& random,
                        CUstream stream) {
  batch_ = place_mla_batch(descriptor_, workload_, pool_, requests, random);
  upload_indices(stream);
  fill_queries(random, stream);
  fill_caches(random, stream);
  if (descriptor_.sinks) draw_sinks(random, stream);
  if (descriptor_.rotates()) {
    token_angles_ = angles_.draw(descriptor_.dtype, workload_, random, stream);
  }
}

kiln_mla_args MlaInputs::args() const {
  return {.size = sizeof(kiln_mla_args),
          .q_latent = q_latent_.get(),
          .q_rope = q_rope_.get(),
          .kv_latent = cache_.latent(),
          .kv_rope = cache_.rope(),
          .kv_scale = descriptor_.group_scales ? cache_.group_scales() : kv_scale_.get(),
          .q_starts = q_starts_.get(),
          .kv_lens = kv_lens_.get(),
          .block_table = block_table_.get(),
          .indices = indices_.get(),
          .scale = workload_.scale,
          .sinks = sinks_.get(),
          .top_k_lens = top_k_lens_.get(),
          .extra_latent = extra_ ? extra_->latent() : nullptr,
          .extra_rope = extra_ ? extra_->rope() : nullptr,
          .extra_scale = extra_ ? extra_->group_scales() : nullptr,
          .extra_indices = extra_indices_.get(),
          .positions = angles_.positions(),
          .cos_sin = angles_.cos_sin(),
          .q_norm_eps = descriptor_.q_norm ? workload_.q_norm_eps : 0};
}

void MlaInputs::attend(float* out, float* lse, CUstream stream) const {
  Index most_keys = 1;
  for (const SlotRange& range : batch_.visible) {
    most_keys = std::max(most_keys, range.end - range.begin);
  }
  const Index tokens = std::ssize(batch_.visible);
  const Index token_scores = most_keys * descriptor_.q_heads;
  const Index tokens_at_once = std::min(tokens, std::max<Index>(1, kScoresAtOnce / token_scores));
  const DeviceBuffer scores = allocate<float>(tokens_at_once * token_scores);
  const DeviceBuffer slots = to_device(batch_.seen_slots, stream);
  const DeviceBuffer visible = to_device(batch_.visible, stream);
  const DeviceBuffer factors = norm_factors(tokens, stream);
  const DeviceBuffer angles = to_device(token_angles_, stream);

  MlaParams params{.q = data_of<Bits>(q_),
                   .q_latent = q_latent_layout_,
                   .q_rope = q_rope_layout_,
                   .cache = cache_.cache(),
                   .extra = extra_ ? extra_->cache() : MlaCache{},
                   .slots = data_of<int>(slots),
                   .visible = data_of<SlotRange>(visible),
                   .most_keys = most_keys,
                   .scores = data_of<float>(scores),
                   .scale = workload_.scale,
                   .out = out,
                   .lse = lse,
                   .sinks = data_of<float>(sinks_.buffer()),
                   .q_factors = data_of<float>(factors),
                   .q_angles = descriptor_.rotate_q ? data_of<float>(angles) : nullptr,
                   .out_angles = descriptor_.unrotate_out ? data_of<float>(angles) : nullptr};
  for (; params.first_token < tokens; params.first_token += tokens_at_once) {
    const Index count = std::min(tokens_at_once, tokens - params.first_token);
    params.threads = count * token_scores;
    launch(kernels_[kScore], params, stream);
    params.threads = count * descriptor_.q_heads * kMlaValueDim / kVectorLength;
    launch(kernels_[kAttend], params, stream);
  }
  synchronize(stream);
}

DeviceBuffer MlaInputs::norm_factors(Index tokens, CUstream stream) const {
  if (!descriptor_.q_norm) return {};
  DeviceBuffer factors = allocate<float>(tokens * descriptor_.q_heads);
  launch(kernels_[kNorm],
         MlaNormParams{.threads = tokens * descriptor_.q_heads,
                       .q = data_of<Bits>(q_),
                       .q_latent = q_latent_layout_,
                       .q_rope = q_rope_layout_,
                       .eps = workload_.q_norm_eps,
                       .factors = data_of<float>(factors)},
         stream);
  return factors;
}

void MlaInputs::upload_indices(CUstream stream) {
  const Limits limits = workload_.limits();
  if (descriptor_.sparse()) {
    const auto tensor = [&](const SlotLists& lists, int length) {
      return HostTensor<int>{lists.entries, {limits.max_tokens, length}, {lists.stride, 1}};
    };
    indices_.assign(tensor(batch_.indices, descriptor_.top_k), stream);
    if (extra_)
      extra_indices_.assign(tensor(batch_.extra_indices, descriptor_.extra_top_k), stream);
    if (descriptor_.top_k_lens) top_k_lens_.assign(batch_.top_k_lens, stream);
    return;
  }
  q_starts_.assign(batch_.placed.q_starts, stream);
  kv_lens_.assign(batch_.placed.kv_lens, stream);
  const std::vector<int>& table = batch_.placed.block_table;
  const std::vector<std::int64_t> shape = {limits.max_requests, pool_.max_pages()};
  const std::vector<std::int64_t> strides = {pool_.table_stride(), 1};
  if (workload_.int64_table) {
    block_table_.assign(HostTensor<std::int64_t>{{table.begin(), table.end()}, shape, strides},
                        stream);
  } else {
    block_table_.assign(HostTensor<int>{table, shape, strides}, stream);
  }
}

void MlaInputs::fill_queries(std::mt19937_64& random, CUstream stream) const {
  const Index tokens = batch_.placed.q_starts.back();
  const float lead = query_lead(workload_.logits == "negative");
  // Far from what the norm leaves.
  const float deviation = descriptor_.q_norm ? 3 : 1;
  q_.fill(kPoisonByte, stream);
  fill_rows(kernels_[kFill], q_, q_latent_layout_, leading_rows(q_latent_layout_, tokens),
            {.seed = random(), .deviation = deviation, .exact = workload_.exact()}, stream);
  fill_rows(kernels_[kFill], q_, q_rope_layout_, leading_rows(q_rope_layout_, tokens, lead),
            {.seed = random(), .deviation = deviation, .exact = workload_.exact()}, stream);
}

void MlaInputs::fill_caches(std::mt19937_64& random, CUstream stream) {
  std::vector<int> positions;
  positions.reserve(batch_.placed.keys.size());
  for (const PlacedKey& key : batch_.placed.keys) positions.push_back(key.position);
  cache_.fill(batch_.key_slots, positions, random, stream);
  if (extra_) extra_->fill(batch_.extra_slots, batch_.extra_positions, random, stream);

  if (descriptor_.kv_format == Format::kElement || descriptor_.group_scales) return;
  if (workload_.scales == "device") {
    kv_scale_.assign(HostTensor<float>{.values = {cache_.cache().scale}}, stream);
  } else if (workload_.scales == "cpu" && kv_scale_.get() == nullptr) {
    kv_scale_.assign_on_cpu(cache_.cache().scale);
  }
}

// From negligible to a few times the keys' share, and every seventh head has none.
void MlaInputs::draw_sinks(std::mt19937_64& random, CUstream stream) {
  std::uniform_real_distribution<float> logit(-2, 8);
  std::vector<float> sinks(descriptor_.q_heads);
  for (std::size_t head = 0; head < sinks.size(); ++head) {
    sinks[head] = head % 7 == 6 ? -infinity() : logit(random);
  }
  sinks_.assign(sinks, stream);
}

}  // namespace kiln::reference
