#include "render/render.h"

#include <algorithm>
#include <iterator>
#include <span>
#include <vector>

#include "render/embedded.h"
#include "render/prelude.h"
#include "support/error.h"

namespace kiln {
namespace {

constexpr std::string_view kIncludePrefix = "#include \"";

// Appends templates to a source. The #line directives make NVRTC's messages name the template.
class Splicer {
 public:
  Splicer(std::string& source, const TemplateLookup& lookup,
          std::span<const GeneratedFile> generated)
      : source_(source), lookup_(lookup), generated_(generated) {}

  // NOLINTNEXTLINE(misc-no-recursion): each file is entered once.
  void splice(std::string_view path, std::string_view wanted_by) {
    if (std::ranges::find(spliced_, path) != spliced_.end()) return;
    spliced_.push_back(path);
    const auto made = std::ranges::find(generated_, path, &GeneratedFile::path);

    const std::optional<std::string_view> text =
        made != generated_.end() ? made->text : lookup_(path);
    if (!text) {
      fail(KILN_INTERNAL_ERROR, "{} needs \"{}\", which is not a path under templates/", wanted_by,
           path);
    }

    mark_line(1, path);
    std::string_view rest = *text;
    for (int number = 1; !rest.empty(); ++number) {
      const std::string_view line = rest.substr(0, rest.find('\n'));
      rest.remove_prefix(std::min(line.size() + 1, rest.size()));
      if (line.starts_with(kIncludePrefix)) {
        const std::string_view quoted = line.substr(kIncludePrefix.size());
        splice(quoted.substr(0, quoted.find('"')), path);
        mark_line(number + 1, path);
      } else {
        if (line != "#pragma once") source_ += line;
        source_ += '\n';
      }
    }
  }

 private:
  void mark_line(int number, std::string_view path) {
    fmt::format_to(std::back_inserter(source_), "#line {} \"{}\"\n", number, path);
  }

  std::string& source_;
  const TemplateLookup& lookup_;
  std::span<const GeneratedFile> generated_;
  std::vector<std::string_view> spliced_;
};

std::optional<std::string_view> find_embedded(std::string_view path) {
  const auto files = embedded_templates();
  const auto file = std::ranges::find(files, path, &EmbeddedFile::path);
  if (file == files.end()) return std::nullopt;
  return file->text;
}

}  // namespace

std::string render(const KernelSpec& spec, const TemplateLookup& lookup) {
  if (!spec.generated.empty() && spec.generated[0].path == kWholeSource)
    return spec.generated[0].text;
  std::string source;
  append_prelude(source, spec);
  Splicer(source, lookup, spec.generated).splice(spec.template_path, spec.entry);
  return source;
}

std::string render(const KernelSpec& spec) { return render(spec, find_embedded); }

}  // namespace kiln
