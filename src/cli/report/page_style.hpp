#pragma once

namespace poolshim::cli {

// No `<`, `>` or `&`: the XML library would escape them, and HTML does not unescape a style sheet.
inline constexpr const char* page_style = R"css(
:root {
  color-scheme: light dark;
  --page: #f5f6f8; --card: #fff; --ink: #1b2230; --faint: #5b6577; --rule: #e1e5ec;
  --note: #fff5dc; --alert: #b3400c;
  --c0: #2563d9; --c1: #d9670b; --c2: #0d9467; --c3: #c2368f;
  --c4: #7a52d1; --c5: #0b8fb0; --c6: #96820a; --c7: #6b7485;
}
@media (prefers-color-scheme: dark) {
  :root {
    --page: #10141b; --card: #1a202a; --ink: #e5e9f0; --faint: #9aa5b8; --rule: #2d3644;
    --note: #382f16; --alert: #ffa068;
    --c0: #6ba1ff; --c1: #ffa14f; --c2: #41d1a0; --c3: #f27cc4;
    --c4: #b195ff; --c5: #4fcbe8; --c6: #d9c84c; --c7: #a3adbf;
  }
}
* { box-sizing: border-box; }
body {
  max-width: 68rem; margin: 0 auto; padding: 1.5rem clamp(.6rem, 3vw, 2rem);
  background: var(--page); color: var(--ink); font: 15px/1.45 system-ui, sans-serif;
  font-variant-numeric: tabular-nums;
}
h1 { margin: 0; font-size: 1.6rem; }
h2 { margin: 0 0 .7rem; font-size: 1.05rem; }
p { margin: .3rem 0; overflow-wrap: anywhere; }
.aside { color: var(--faint); font-size: .87rem; }
.note { margin-top: .6rem; padding: .5rem .9rem; border-radius: 8px; background: var(--note); }
section, .figure {
  padding: .9rem 1.1rem; border: 1px solid var(--rule); border-radius: 10px;
  background: var(--card);
}
section, .figures { margin-top: .9rem; }
.figures { display: grid; grid-template-columns: repeat(auto-fit, minmax(9rem, 1fr)); gap: .9rem; }
.figure strong { display: block; font-size: 1.45rem; }
.alert { color: var(--alert); }

.scroll { overflow-x: auto; }
table { width: 100%; border-collapse: collapse; font-size: .92rem; }
th, td { padding: .35rem 1.3rem .35rem 0; text-align: left; vertical-align: top; }
th:last-child, td:last-child { padding-right: 0; }
th { color: var(--faint); font-weight: 500; white-space: nowrap; }
td { border-top: 1px solid var(--rule); white-space: nowrap; }
td.long { min-width: 14rem; white-space: normal; overflow-wrap: anywhere; }
.number { width: 1%; text-align: right; }

.chart {
  display: grid; grid-template: "y plot" clamp(11rem, 28vw, 16rem) ". x" auto / auto 1fr;
  gap: .5rem; margin-top: 1.2rem; color: var(--faint); font-size: .78rem; white-space: nowrap;
}
.chart svg { grid-area: plot; width: 100%; height: 100%; min-width: 0; overflow: visible; }
.chart path { fill: none; vector-effect: non-scaling-stroke; stroke-linejoin: round; }
.x, .y { display: flex; justify-content: space-between; }
.x { grid-area: x; }
.x span { display: flex; justify-content: center; width: 0; }
.x span:first-child { justify-content: flex-start; }
.x span:last-child { justify-content: flex-end; }
.y { grid-area: y; flex-direction: column-reverse; text-align: right; line-height: 0; }
.grid { stroke: var(--rule); }
path.series { stroke: var(--line); stroke-width: 1.5; }
path.series:hover { stroke-width: 3; }
.legend {
  display: flex; flex-wrap: wrap; gap: .15rem 1.4rem; margin: .8rem 0 .4rem; padding: 0;
  list-style: none; font-size: .87rem; overflow-wrap: anywhere;
}
.legend li::before {
  content: ""; display: inline-block; width: .7em; height: .7em; margin-right: .45em;
  border-radius: 2px; background: var(--line);
}
.c0 { --line: var(--c0); } .c1 { --line: var(--c1); } .c2 { --line: var(--c2); }
.c3 { --line: var(--c3); } .c4 { --line: var(--c4); } .c5 { --line: var(--c5); }
.c6 { --line: var(--c6); } .c7 { --line: var(--c7); }

.bars {
  display: grid; grid-template-columns: auto 1fr auto; gap: 0 .7rem; align-items: center;
  font-size: .82rem; text-align: right;
}
.limit { color: var(--faint); }
.bar {
  min-width: 2px; height: .75rem; border-radius: 0 3px 3px 0; background: var(--c0);
  print-color-adjust: exact;
}

@media (max-width: 36rem) {
  .x span:nth-child(even), thead, td:empty { display: none; }
  table, tbody, tr { display: block; }
  tr { padding: .45rem 0; border-top: 1px solid var(--rule); }
  tr td, tr td.long, tr td.number {
    display: flex; width: auto; min-width: 0; padding: 0; border: 0; text-align: left;
    white-space: normal; overflow-wrap: anywhere;
  }
  td::before { content: attr(data-heading); flex: 0 0 7.5rem; color: var(--faint); }
}
)css";

}  // namespace poolshim::cli
