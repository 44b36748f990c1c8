// A descriptor's "mask" and "score", and the "inputs" that they read.
#pragma once

#include <kiln/attention.h>

#include "descriptor/fields.h"
#include "variants/inputs.h"
#include "variants/variants.h"

namespace kiln::attention {

struct Expression {
  std::string text;
  std::shared_ptr<const variants::Variant> code;  // null: the descriptor has none

  explicit operator bool() const { return code != nullptr; }
};

struct Expressions {
  variants::Scope scope;
  Expression mask;
  Expression score;
  int mask_reach = 0;  // the most keys that the mask is known to leave a query; 0: no such bound

  [[nodiscard]] bool any() const { return mask || score; }
};

// `scope` lacks its inputs.
Expressions parse_expressions(const Fields& fields, variants::Scope scope);

// Only the fields in use, so that other descriptors keep the form that their records are under.
Json canonical_fields(const Expressions& expressions);

std::vector<GeneratedFile> generated_files(const Expressions& expressions);

// These two allocate only to throw.
void check_inputs(const Expressions& expressions, const kiln_attention_args& args, int device);
variants::InputViews input_views(const Expressions& expressions, const Expression& reader,
                                 const kiln_attention_args& args);

}  // namespace kiln::attention
