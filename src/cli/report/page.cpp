#include "cli/report/page.hpp"

#include <fmt/format.h>

#include <sstream>

#include "cli/report/charts.hpp"
#include "cli/report/markup.hpp"
#include "cli/report/page_style.hpp"
#include "cli/report/readable.hpp"

namespace poolshim::cli {
namespace {

void add_head(pugi::xml_node html) {
  pugi::xml_node head = html.append_child("head");
  set_attribute(head.append_child("meta"), "charset", "utf-8");
  const pugi::xml_node policy = head.append_child("meta");
  set_attribute(policy, "http-equiv", "Content-Security-Policy");
  set_attribute(policy, "content", "default-src 'none'; style-src 'unsafe-inline'");
  const pugi::xml_node viewport = head.append_child("meta");
  set_attribute(viewport, "name", "viewport");
  set_attribute(viewport, "content", "width=device-width, initial-scale=1");
  add_element(head, "title", "", "poolshim report");
  add_element(head, "style", "", page_style);
}

void add_figures(pugi::xml_node body, const Findings& findings) {
  const pugi::xml_node figures = add_element(body, "div", "figures");
  const auto add = [&](std::string_view label, const std::string& value, bool alert) {
    const pugi::xml_node figure = add_element(figures, "div", "figure");
    add_element(figure, "span", "aside", label);
    add_element(figure, "strong", alert ? "alert" : "", value.empty() ? "\u2013" : value);
  };
  std::uint64_t calls = 0, hits = 0, warnings = 0;
  for (const auto& [key, total] : findings.features) {
    if (key.second == "copy") continue;  // Its calls are not allocations.
    calls += total.calls;
    hits += total.hits;
  }
  for (const auto& entry : findings.warnings.rows) warnings += entry.second.times;
  const auto& by_peak = findings.process_rows.items;
  const std::uint64_t peak = by_peak.empty() ? 0 : by_peak.begin()->first;
  const bool leaks_known = findings.processes > findings.processes_without_summary;

  add("Device peak", peak == 0 ? "" : readable::size(peak), false);
  add("Allocation hit rate", hit_rate(hits, calls), false);
  add("Warnings", fmt::to_string(warnings), warnings != 0);
  add("Never freed", leaks_known ? readable::size(findings.leaked_bytes) : "",
      findings.leaked_bytes != 0);
}

pugi::xml_node add_section(pugi::xml_node body, std::string_view title) {
  const pugi::xml_node section = add_element(body, "section");
  add_element(section, "h2", "", title);
  return section;
}

void add_charts(pugi::xml_node body, const Findings& findings) {
  const pugi::xml_node memory = add_section(body, "Memory over time");
  if (findings.series.items.empty()) {
    add_element(memory, "p", "aside",
                findings.processes_with_calls == 0 ? no_calls_advice : "No call allocated memory.");
    return;
  }
  add_memory_chart(memory, findings);
  add_size_histogram(add_section(body, "Allocations by size"), findings);
}

void add_table(pugi::xml_node section, const ReportTable& table) {
  if (table.rows.empty()) {
    add_element(section, "p", "aside", table.if_empty);
    return;
  }
  constexpr std::size_t longest_unwrapped = 36;
  const pugi::xml_node element = add_element(add_element(section, "div", "scroll"), "table");
  const pugi::xml_node headings = add_element(add_element(element, "thead"), "tr");
  for (const ReportTable::Column& column : table.columns) {
    add_element(headings, "th", column.numeric ? "number" : "", column.heading);
  }
  const pugi::xml_node rows = add_element(element, "tbody");
  for (const Cells& cells : table.rows) {
    const pugi::xml_node row = add_element(rows, "tr");
    for (std::size_t i = 0; i < cells.size(); ++i) {
      const char* wrapping = cells[i].size() > longest_unwrapped ? "long" : "";
      const ReportTable::Column& column = table.columns[i];
      set_attribute(add_element(row, "td", column.numeric ? "number" : wrapping, cells[i]),
                    "data-heading", std::string(column.heading));
    }
  }
  if (table.left_out != 0) {
    add_element(section, "p", "aside", fmt::format("And {} more.", table.left_out));
  }
}

}  // namespace

std::string report_page(const Findings& findings, const ReportContents& contents) {
  pugi::xml_document document;
  document.append_child(pugi::node_doctype).set_value("html");
  pugi::xml_node html = document.append_child("html");
  set_attribute(html, "lang", "en");
  add_head(html);

  const pugi::xml_node body = add_element(html, "body");
  add_element(body, "h1", "", "poolshim report");
  add_element(body, "p", "aside", contents.headline);
  for (const std::string& note : contents.notes) add_element(body, "p", "note", note);
  add_figures(body, findings);
  add_charts(body, findings);
  for (const ReportTable& table : contents.tables) add_table(add_section(body, table.title), table);

  std::ostringstream page;
  document.save(page, "", pugi::format_raw | pugi::format_no_declaration);
  return page.str() + '\n';
}

}  // namespace poolshim::cli
