#include "ops/attention/kernels.h"

#include "ops/resources.h"

namespace kiln::attention {
namespace {

KernelSpec spec_of(const Descriptor& descriptor, const char* entry, const char* template_path,
                   std::initializer_list<Constant> own) {
  KernelSpec spec{.entry = entry,
                  .template_path = template_path,
                  .element = descriptor.dtype,
                  .constants = {{"kHeadDim", descriptor.head_dim},
                                {"kValueDim", descriptor.value_dim},
                                {"kKvHeads", descriptor.kv_heads},
                                {"kGroup", descriptor.group()},
                                {"kPageSize", descriptor.page_size},
                                {"kQFormat", static_cast<int>(descriptor.q_format)},
                                {"kKvFormat", static_cast<int>(descriptor.kv_format)},
                                {"kTokenScales", descriptor.token_scales},
                                {"kCausal", descriptor.causal},
                                {"kWindow", descriptor.window},
                                {"kChunk", descriptor.chunk},
                                {"kSinks", descriptor.sinks},
                                {"kSoftCap", descriptor.soft_cap > 0},
                                {"kAlibi", descriptor.alibi},
                                {"kTreeMask", descriptor.tree_mask},
                                {"kMaskCode", bool{descriptor.expressions.mask}},
                                {"kScoreCode", bool{descriptor.expressions.score}}},
                  .generated = generated_files(descriptor.expressions)};
  spec.constants.insert(spec.constants.end(), own);
  return spec;
}

// For the kernels that know of prefill tiles.
KernelSpec tiled_spec(const Descriptor& descriptor, const PrefillTiles& tiles, const char* entry,
                      const char* template_path, std::initializer_list<Constant> own) {
  KernelSpec spec =
      spec_of(descriptor, entry, template_path,
              {{"kBatchInvariant", descriptor.batch_invariant},
               {"kFp8Products", tiles.wgmma != 0 && descriptor.q_format != Format::kElement},
               {"kTileRows", tiles.rows},
               {"kKeyTile", tiles.keys},
               {"kBoxKeys", tiles.wgmma != 0 ? box_keys(descriptor, tiles) : 1},
               {"kPackedHeads", packed_heads(descriptor)}});
  spec.constants.insert(spec.constants.end(), own);
  return spec;
}

KernelSpec plan_spec(const Descriptor& descriptor, const PrefillTiles& tiles) {
  KernelSpec spec = tiled_spec(descriptor, tiles, "attention_plan", "attention/plan.cu",
                               {{"kShareSms", tiles.wgmma != 0}});
  spec.threads = 256;
  return spec;
}

KernelSpec wgmma_spec(const Descriptor& descriptor, const PrefillTiles& tiles) {
  const bool fp8 = descriptor.q_format != Format::kElement;
  const int threads = (tiles.rows / 64 + (widens(descriptor) ? 2 : 1)) * kWarpgroupThreads;
  const bool is_one_product =
      least_launch_registers(descriptor.value_dim, /*a_in_registers=*/true) <=
      launch_registers(threads);
  const int product_dims = is_one_product ? descriptor.value_dim : 128;
  KernelSpec spec = tiled_spec(descriptor, tiles, "attention_prefill", "attention/prefill_wgmma.cu",
                               {{"kQStages", tiles.q_stages},
                                {"kKvStages", tiles.kv_stages},
                                {"kStashInShared", stash_fits_shared(descriptor, tiles)},
                                {"kQInRegisters", tiles.q_in_registers != 0},
                                {"kSpareRegisters", spare_registers(descriptor, tiles)},
                                {"kProductDims", product_dims},
                                {"kTakeTurns", tiles.take_turns != 0 && tiles.rows > 64}});
  spec.threads = threads;
  spec.shared_bytes = shared_bytes(descriptor, tiles);
  spec.wgmma_shapes = {
      {.n = tiles.keys, .a_in_registers = tiles.q_in_registers != 0, .e4m3 = fp8},
      {.n = product_dims, .a_in_registers = true, .b_transposed = !fp8, .e4m3 = fp8}};
  if (const int rest = descriptor.value_dim - product_dims; rest > 0) {
    spec.wgmma_shapes.push_back(
        {.n = rest, .a_in_registers = true, .b_transposed = !fp8, .e4m3 = fp8});
  }
  return spec;
}

KernelSpec portable_spec(const Descriptor& descriptor, const PrefillTiles& tiles) {
  KernelSpec spec = tiled_spec(
      descriptor, tiles, "attention_prefill_mma", "attention/prefill_mma.cu",
      {{"kQInRegisters", tiles.q_in_registers != 0}, {"kBlocksPerSm", tiles.blocks_per_sm}});
  spec.threads = 2 * tiles.rows;
  spec.shared_bytes = shared_bytes(descriptor, tiles);
  return spec;
}

KernelSpec fold_spec(const Descriptor& descriptor, const PrefillTiles& tiles) {
  KernelSpec spec = tiled_spec(descriptor, tiles, "attention_fold", "attention/fold.cu", {});
  spec.threads = kFoldThreads;
  return spec;
}

KernelSpec decode_spec(const Descriptor& descriptor, const DecodeTiles& tiles) {
  KernelSpec spec = spec_of(descriptor, "attention_decode", "attention/decode.cu",
                            {{"kSparseBlock", descriptor.sparse_block},
                             {"kRows", tiles.rows},
                             {"kBlockHeads", tiles.heads},
                             {"kTeamBlocks", team_blocks(descriptor, tiles)},
                             {"kStages", tiles.stages},
                             {"kBlocksPerSm", tiles.blocks_per_sm}});
  spec.threads = 32 * tiles.warps;
  spec.shared_bytes = shared_bytes(descriptor, tiles);
  return spec;
}

}  // namespace

std::vector<KernelSpec> kernel_specs(const Descriptor& descriptor, const Tiles& tiles) {
  if (!uses_prefill(descriptor)) return {decode_spec(descriptor, tiles.decode)};
  const PrefillTiles& prefill = tiles.prefill;
  std::vector<KernelSpec> specs = {
      plan_spec(descriptor, prefill),
      prefill.wgmma != 0 ? wgmma_spec(descriptor, prefill) : portable_spec(descriptor, prefill),
      fold_spec(descriptor, prefill)};
  if (uses_decode(descriptor)) specs.push_back(decode_spec(descriptor, tiles.decode));
  return specs;
}

}  // namespace kiln::attention
