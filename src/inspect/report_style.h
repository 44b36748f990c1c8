#pragma once

#include <string_view>

namespace kiln::inspect {

inline constexpr std::string_view kReportStyle = R"css(
:root {
  color-scheme: light dark;
  --page: #f6f5f2; --card: #fff; --ink: #1d1c1a; --soft: #67635c; --line: #e4e1da;
  --winner: #d9540f; --guess: #2563c9; --timed: #98938a; --failed: #c01c40; --flaw: #fbe9c6;
}
@media (prefers-color-scheme: dark) {
  :root {
    --page: #141413; --card: #1e1e1c; --ink: #edebe6; --soft: #a5a198; --line: #353431;
    --winner: #ff8a47; --guess: #74a9ff; --timed: #85817a; --failed: #ff7590; --flaw: #54401a;
  }
}
.attention { --hue: #2b8fb3 } .moe { --hue: #9a62d6 } .mla { --hue: #2f9e63 }
.append { --hue: #c7961a } .merge { --hue: #d1609c } .route { --hue: #859c28 }
.grouped_gemm { --hue: #6470e0 } .repack { --hue: #b0764f } .other, .timed { --hue: var(--timed) }
.winner { --hue: var(--winner) } .guess { --hue: var(--guess) }

* { box-sizing: border-box }
body {
  max-width: 1160px; margin: 0 auto; padding: 28px 24px; background: var(--page); color: var(--ink);
  font: 14px/1.45 Inter, system-ui, sans-serif; font-variant-numeric: tabular-nums;
  overflow-wrap: anywhere;
}
h1, h2, h3, p, dl, dd, ol, ul, figure { margin: 0; padding: 0 }
h1 { font-size: 26px; letter-spacing: -.02em }
h2 { font-size: 19px; margin-bottom: 4px }
h3 { font-size: 15px }
code { font: 12px/1.5 ui-monospace, "DejaVu Sans Mono", monospace }
header { display: flex; flex-wrap: wrap; gap: 8px; justify-content: space-between; align-items: end }
header p, footer, small, dt, dd, th, .note, .legend, .heading { color: var(--soft) }
nav { display: flex; gap: 18px }
a { color: var(--guess); text-decoration: none }
section, footer { margin-top: 26px }
footer, small, dd, .note, .legend { font-size: 12.5px }
summary { cursor: pointer }
mark { padding: 1px 6px; border-radius: 4px; background: var(--flaw); color: inherit }

.card { min-width: 0; border: 1px solid var(--line); border-radius: 10px; background: var(--card) }
section .card, .more { margin-top: 10px }
.more > summary { padding: 6px 16px; color: var(--guess) }
.empty { margin-top: 20px; padding: 56px 20px; text-align: center }
.figures, .overview { display: grid; gap: 12px; margin-top: 12px }
.figures { grid-template-columns: repeat(auto-fit, minmax(160px, 1fr)); margin-top: 18px }
.overview { grid-template-columns: repeat(auto-fit, minmax(min(400px, 100%), 1fr)) }
.figures .card, figure.card { padding: 13px 16px }
dd b { display: block; color: var(--ink); font-size: 26px; letter-spacing: -.02em }
figure { display: flex; flex-direction: column }
figure .legend { margin-top: auto }

.legend { display: flex; flex-wrap: wrap; gap: 4px 16px }
section > .legend > :first-child { margin-right: auto }
.family::before, .key::before, .rule::before {
  content: ""; display: inline-block; width: 9px; height: 9px; margin-right: 6px;
  border-radius: 50%; background: var(--hue);
}
.key.guess::before { width: 7px; height: 7px; border: 2px solid var(--hue); background: none }
.rule::before {
  width: 18px; height: 0; border-top: 1.5px solid var(--soft); border-radius: 0;
  vertical-align: middle;
}
.rule.twice::before { border-top-style: dashed }
.chip { padding: 2px 10px; border: 1px solid var(--line); border-radius: 12px }
.chip b { margin-left: 4px; color: var(--ink) }
.failed { color: var(--failed) }

svg { display: block; width: 100%; overflow: visible }
line { stroke: var(--line) }
line.floor, line.twice { stroke: var(--soft); stroke-width: 1.3 }
line.twice { stroke-dasharray: 4 4; stroke-width: 1 }
text { fill: var(--soft); font-size: 11px; text-anchor: middle }
text.end { text-anchor: end }
text.failed { fill: var(--failed); font-weight: 700 }
circle { fill: var(--hue) }
circle.timed { fill-opacity: .55 }
circle.guess { fill: transparent; stroke: var(--hue); stroke-width: 1.8 }
circle.point { fill-opacity: .85; stroke: var(--card) }
.plot { padding: 16px 18px 28px 46px }
.plot svg { height: 190px }
.bar { position: relative; display: block; height: 8px; border-radius: 4px; background: var(--line) }
.bar i { display: block; height: 100%; border-radius: 4px; background: var(--hue, var(--soft)) }
.totals { display: grid; grid-template-columns: auto 1fr auto auto; gap: 14px; margin: 18px 0 }
.totals li { display: contents }
.totals .bar { align-self: center; height: 12px; background: none }
.totals li > :nth-child(n + 3) { text-align: right }

.title { display: flex; flex-wrap: wrap; gap: 0 16px; align-items: baseline; padding: 10px 16px }
.title > span { flex: 1 1 320px }
.title code { margin-left: 6px }
.title small::after, .bucket > summary > :first-child::before {
  content: ""; display: inline-block; margin: 0 2px 1px 8px; border: 4px solid transparent;
  border-left: 5px solid var(--timed); border-right: 0;
}
.bucket > summary > :first-child::before { margin: 0 8px 1px 0 }
[open] > .title small::after, .bucket[open] > summary > :first-child::before { rotate: 90deg }
.row {
  display: grid; grid-template-columns: 130px 1fr 52px 70px 70px 150px; gap: 0 14px;
  align-items: center; padding: 0 16px; border-top: 1px solid var(--line);
}
.row > :nth-child(n + 3) { text-align: right }
.bucket > .row > :nth-child(4) { font-weight: 600 }
summary.row:hover, tr:hover td { background: color-mix(in srgb, var(--line) 30%, transparent) }
.heading, th { font-size: 12px; font-weight: 400 }
.strip { height: 30px }
.meter { display: grid; grid-template-columns: 1fr 42px; align-items: center }
.trials { padding: 4px 16px 12px 29px }
.trials ol { margin-bottom: 8px }
.trials li {
  display: grid; grid-template-columns: 72px 2fr 3fr; gap: 0 14px; align-items: center;
  padding: 2px 0; font-size: 12.5px;
}
.trials li > :first-child { text-align: right }
.trials .unrun { color: var(--soft) }
.trials .bar { background: none }
.trials .bar::after {
  content: ""; position: absolute; inset: -3px auto -3px var(--floor); width: 1.5px;
  background: var(--ink);
}

.search {
  display: grid; grid-template-columns: repeat(auto-fit, minmax(min(400px, 100%), 1fr));
  border-top: 1px solid var(--line);
}
.search .plot { padding-top: 26px }
.search .plot svg { height: 250px }
line.best { stroke: var(--winner); stroke-width: 1.8 }
.rule.best::before { border-color: var(--winner) }
.plans { max-height: 304px; overflow: auto; padding: 12px 16px; font-size: 12.5px }
.plans ul { list-style: none }
.plans ul ul { margin-left: 5px; border-left: 1px solid var(--timed) }
.plans ul ul > li { position: relative; padding-left: 13px }
.plans ul ul > li::before {
  content: ""; position: absolute; inset: 9px auto auto 0; width: 9px;
  border-top: 1px solid var(--timed);
}
.plans .pruned, .plans code { color: var(--soft) }
.plans .won { color: var(--winner) }

.scroll { overflow-x: auto }
table { width: 100%; border-collapse: collapse; font-size: 13px; white-space: nowrap }
th, td { padding: 5px 16px 5px 0; border-top: 1px solid var(--line); text-align: right }
tr > :nth-child(-n + 4) { text-align: left }
tr > :first-child { width: 130px; padding-left: 16px }
tr > :nth-child(2) { width: 28% }

@media (max-width: 760px) {
  body { padding: 18px 12px }
  .row { grid-template-columns: 1fr 40px 42px 42px 38px; gap: 0 6px; padding: 5px 12px 0 }
  summary.row { font-size: 13px }
  .heading { font-size: 11px }
  .strip { grid-area: 2 / 1 / 3 / -1 }
  .meter { display: block }
  .meter .bar { display: none }
  .title { padding: 10px 12px }
  .trials { padding: 6px 12px 12px }
  .trials li { grid-template-columns: 64px 1fr }
  .trials li code { grid-column: 2 }
}
)css";

}  // namespace kiln::inspect
