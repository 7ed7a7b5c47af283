#include "cli/report/charts.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <limits>

#include "cli/report/markup.hpp"
#include "cli/report/readable.hpp"

namespace poolshim::cli {
namespace {

constexpr int axis_parts = 4;
constexpr double drawing_size = 1000;

struct Scale {
  std::chrono::duration<double> duration;
  std::uint64_t bytes_per_part;

  double x(std::chrono::microseconds time) const { return time / duration * drawing_size; }
  double y(std::uint64_t bytes) const {
    const double parts = static_cast<double>(bytes) / static_cast<double>(bytes_per_part);
    return drawing_size * (1 - parts / axis_parts);
  }
};

Scale scale_for(const Findings& findings) {
  std::chrono::microseconds longest{axis_parts};
  for (const auto& entry : findings.series.items)
    longest = std::max(longest, entry.second.duration);
  // Three significant bits give round labels and waste little height.
  const std::uint64_t part = (findings.series.items.begin()->first - 1) / axis_parts + 1;
  const std::uint64_t unit = std::max<std::uint64_t>(std::bit_floor(part) / 4, 1);
  return {longest, (part + unit - 1) / unit * unit};
}

std::string outline(const Series& series, const Scale& scale) {
  std::string path = fmt::format("M0 {}", drawing_size);
  for (const Timeline::Step& step : series.holding.timeline.steps()) {
    path += fmt::format("H{:.1f}", scale.x(step.start));
    if (step.lowest != step.highest) {
      path += fmt::format("V{:.0f}V{:.0f}", scale.y(step.lowest), scale.y(step.highest));
    }
    path += fmt::format("V{:.0f}", scale.y(step.last));
  }
  return path + fmt::format("H{:.1f}", scale.x(series.duration));
}

void add_axes(pugi::xml_node chart, pugi::xml_node drawing, const Scale& scale) {
  const pugi::xml_node sizes = add_element(chart, "div", "y");
  const pugi::xml_node times = add_element(chart, "div", "x");
  std::string grid;
  for (int part = 0; part <= axis_parts; ++part) {
    add_element(sizes, "span", "", readable::size(scale.bytes_per_part * part));
    add_element(times, "span", "", readable::duration(scale.duration * part / axis_parts));
    grid += fmt::format("M0 {}H{}", drawing_size * part / axis_parts, drawing_size);
  }
  set_attribute(add_element(drawing, "path", "grid"), "d", grid);
}

std::string size_class_limit(int exponent) {
  if (exponent == std::numeric_limits<std::uint64_t>::digits) return "16 EiB";
  return readable::size(std::uint64_t{1} << exponent);
}

}  // namespace

void add_memory_chart(pugi::xml_node parent, const Findings& findings) {
  const Scale scale = scale_for(findings);
  const pugi::xml_node chart = add_element(parent, "div", "chart");
  pugi::xml_node drawing = add_element(chart, "svg");
  set_attribute(drawing, "viewBox", fmt::format("0 0 {0} {0}", drawing_size));
  set_attribute(drawing, "preserveAspectRatio", "none");
  set_attribute(drawing, "role", "img");
  set_attribute(drawing, "aria-label", "Bytes in use over time; the list below gives each peak");
  add_axes(chart, drawing, scale);

  const pugi::xml_node legend = add_element(parent, "ul", "legend");
  int colour = 0;
  for (const auto& [peak, series] : findings.series.items) {
    const std::string label = fmt::format("{}, {}: peak {}", series.process,
                                          readable::place(series.device), readable::size(peak));
    const std::string classes = fmt::format("series c{}", colour++);
    const pugi::xml_node line = add_element(drawing, "path", classes);
    set_attribute(line, "d", outline(series, scale));
    add_element(line, "title", "", label);
    add_element(legend, "li", classes, label);
  }
  std::string caption = "Bytes that the program held, from each process's first event.";
  if (findings.series.offered > findings.series.items.size()) {
    caption += fmt::format(" These are the highest {} of {} lines.", findings.series.items.size(),
                           findings.series.offered);
  }
  add_element(parent, "p", "aside", caption);
}

void add_size_histogram(pugi::xml_node parent, const Findings& findings) {
  std::uint64_t tallest = 0;
  for (const auto& entry : findings.sizes) tallest = std::max(tallest, entry.second);

  const pugi::xml_node bars = add_element(parent, "div", "bars");
  const int last = findings.sizes.rbegin()->first;
  for (int exponent = findings.sizes.begin()->first; exponent <= last; ++exponent) {
    const auto found = findings.sizes.find(exponent);
    const std::uint64_t count = found == findings.sizes.end() ? 0 : found->second;
    const double share = 100 * static_cast<double>(count) / static_cast<double>(tallest);
    add_element(bars, "span", "limit", "\u2264 " + size_class_limit(exponent));
    set_attribute(add_element(bars, "span", count == 0 ? "" : "bar"), "style",
                  fmt::format("width:{:.1f}%", share));
    add_element(bars, "span", "count", fmt::to_string(count));
  }
}

}  // namespace poolshim::cli
