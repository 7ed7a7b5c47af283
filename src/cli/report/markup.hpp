// Builds HTML with an XML library.
#pragma once

#include <pugixml.hpp>
#include <string>
#include <string_view>

namespace poolshim::cli {

// Always gives the element a text node, since HTML reads `<td/>` as a cell that is left open.
inline pugi::xml_node add_element(pugi::xml_node parent, const char* tag,
                                  std::string_view classes = {}, std::string_view text = {}) {
  pugi::xml_node element = parent.append_child(tag);
  if (!classes.empty()) element.append_attribute("class") = std::string(classes).c_str();
  element.append_child(pugi::node_pcdata).set_value(std::string(text).c_str());
  return element;
}

inline void set_attribute(pugi::xml_node element, const char* name, const std::string& value) {
  element.append_attribute(name) = value.c_str();
}

}  // namespace poolshim::cli
