#include <algorithm>
#include <cmath>
#include <ranges>

#include "inspect/report_sections.h"
#include "inspect/stored_json.h"
#include "inspect/text.h"

namespace kiln::inspect {
namespace {

using search::Attempt;
using search::Tree;

// Evaluations across and time up, as percentages. Slower attempts lie on the top edge.
class Axes {
 public:
  explicit Axes(const Tree& tree) : count_(static_cast<double>(tree.attempts.size())) {
    const std::vector<std::size_t> ranking = tree.ranking();
    const double best_us = tree.attempts[ranking.front()].us;
    const double start_us = std::max(best_us, tree.attempts[0].us);
    const double span = std::max(start_us - best_us, 0.04 * best_us);
    least_us_ = std::max(0.0, best_us - (span / 4));
    most_us_ = start_us + (2 * span);
  }

  [[nodiscard]] double x(double evaluations) const { return 100 * evaluations / count_; }
  [[nodiscard]] double y(double us) const {
    return std::clamp(100 * (most_us_ - us) / (most_us_ - least_us_), 0.0, 100.0);
  }

  [[nodiscard]] Html grid() const {
    constexpr int kSteps = 4;
    Html marks;
    for (int step = 0; step <= kSteps; ++step) {
      const double us = std::lerp(least_us_, most_us_, 1.0 * step / kSteps);
      marks += Html(
          "<line y1='{0:.1f}%' y2='{0:.1f}%' x2='100%'/>"
          "<text class=end x=-7 y='{0:.1f}%' dy=4>{1}</text>",
          y(us), us_text(us));
    }
    const int stride = static_cast<int>(std::ceil(count_ / kSteps));
    for (int count = 0; count <= count_; count += stride) {
      marks += Html("<text x='{:.1f}%' y='100%' dy=16>{}</text>", x(count), count);
    }
    return marks;
  }

 private:
  double count_;
  double least_us_ = 0;
  double most_us_ = 0;
};

Html progress_plot(const Tree& tree) {
  const Axes axes(tree);
  Html dots;
  Html steps;
  const auto join = [&](double from_x, double from_y, double to_x, double to_y) {
    steps += Html("<line class=best x1='{:.1f}%' y1='{:.1f}%' x2='{:.1f}%' y2='{:.1f}%'/>", from_x,
                  from_y, to_x, to_y);
  };
  double best_x = axes.x(1);
  double best_y = axes.y(tree.attempts[0].us);
  for (std::size_t i = 0; i < tree.attempts.size(); ++i) {
    const Attempt& attempt = tree.attempts[i];
    const double x = axes.x(static_cast<double>(i + 1));
    const Html tip("<title>Attempt {}, {}: {}</title>", i, tree.label(i), attempt.summary());
    if (!attempt.passed()) {
      dots += Html("<text class=failed x='{:.1f}%' y=-4>▲{}</text>", x, tip);
      continue;
    }
    const double y = axes.y(attempt.us);
    const bool won = attempt.standing == search::Standing::kWon;
    dots += Html("<circle class={} cx='{:.1f}%' cy='{:.1f}%' r={}>{}</circle>",
                 won ? "winner" : (i == 0 ? "guess" : "timed"), x, y, won || i == 0 ? 5 : 3, tip);
    if (y <= best_y) continue;
    join(best_x, best_y, x, best_y);
    join(x, best_y, x, y);
    best_x = x;
    best_y = y;
  }
  join(best_x, best_y, 100, best_y);
  return Html(
      "<div class=plot><svg role=img aria-label='Best time against evaluations'>{}{}{}</svg></div>",
      axes.grid(), steps, dots);
}

Html plan_item(const Tree& tree, std::size_t index) {
  const search::Plan& plan = tree.plans[index];
  const std::optional<std::size_t> best = tree.best_of(index);
  const std::vector<std::size_t> own = tree.attempts_of(index);
  Html result("{}", own.empty() ? search::state_name(plan.state) : "no time");
  if (best) {
    const bool won = tree.attempts[*best].standing == search::Standing::kWon;
    result = Html("<b class={}>{} µs</b> <code>{}</code>", won ? "won" : "lost",
                  us_text(tree.attempts[*best].us), tree.label(*best));
  }
  return Html("<li class={}>{} <small>{} · {}</small> {}", search::state_name(plan.state),
              plan.text, plan.proposer, counted(own.size(), "attempt", "attempts"), result);
}

Html plan_tree(const Tree& tree) {
  Html items;
  int open_lists = 0;
  for (const auto [plan, depth] : tree.outline()) {
    for (; open_lists <= depth; ++open_lists) items += Html("<ul>");
    for (; open_lists > depth + 1; --open_lists) items += Html("</ul>");
    items += plan_item(tree, plan);
  }
  for (; open_lists > 0; --open_lists) items += Html("</ul>");
  return Html("<div class=plans>{}</div>", items);
}

Html search_card(const Tree& tree) {
  return Html(
      "<details class=card open><summary class=title><span>{}</span><small>{} · {} · floor {} µs"
      "</small></summary><div class=search>{}{}</div></details>\n",
      descriptor_title(parse_stored(tree.key.descriptor)), tree.key.bucket, tree.key.gpu,
      us_text(tree.floor_us), progress_plot(tree), plan_tree(tree));
}

}  // namespace

Html search_cards(std::span<const search::Tree> trees) {
  std::vector<Html> cards;
  for (const Tree& tree : trees) cards.push_back(search_card(tree));
  return Html(
      "<p class=legend><span>Time in µs against evaluations, with the slowest on the top line, and "
      "the tree of plans.</span>"
      "<span class='rule best'>best so far</span><span class='key winner'>won at the gate</span>"
      "<span class='key guess'>best guess</span><span class='key timed'>other</span>"
      "<span><b class=failed>▲</b> no time</span></p>\n{}",
      folded(cards, "the searches"));
}

}  // namespace kiln::inspect
