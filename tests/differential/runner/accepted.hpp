// The differences that are meant. docs/guarantees.md has each by its name, which a test checks.
#pragma once

#include <algorithm>
#include <string_view>

#include "runner/compare.hpp"

namespace differential {

struct Accepted {
  std::string_view name;
  std::string_view configurations;
  bool (*matches)(const Signature&);
};

inline bool is_about(const Signature& s, std::string_view words) {
  return s.subject.find(words) != std::string::npos;
}

inline bool is_one_of(const std::string& word, std::initializer_list<std::string_view> words) {
  return std::find(words.begin(), words.end(), word) != words.end();
}

inline constexpr Accepted accepted_differences[] = {
    {"Repaired copy", "compat fast maxwell vgpu",
     [](const Signature& s) {
       return s.name.starts_with("cuMemcpy") && is_about(s, "host-pool block") &&
              !is_about(s, "freed") && s.bare == "1" && s.shim == "0";
     }},
    {"Updating an executable with another graph's memory nodes", "maxwell vgpu",
     [](const Signature& s) {
       return s.name == "cuGraphExecUpdate" && is_about(s, "another graph with memory nodes") &&
              s.bare == "910" && s.shim == "0";
     }},
    {"Exportable, imported and managed memory", "maxwell vgpu",
     [](const Signature& s) {
       const bool is_refused = (is_about(s, "exportable") || is_about(s, "managed type")) &&
                               s.bare == "0" && s.shim == "801";
       return is_refused || (s.name == "cuDeviceGetAttribute" &&
                             s.subject.starts_with("attribute 119") && s.shim == "value=0");
     }},
    {"Managed memory under a profile", "maxwell vgpu",
     [](const Signature& s) {
       if (s.name == "cuDeviceGetAttribute") {
         const std::string attribute = s.subject.substr(0, s.subject.find_first_of(", ", 10));
         return s.shim == "value=0" &&
                is_one_of(attribute, {"attribute 83", "attribute 88", "attribute 89",
                                      "attribute 100", "attribute 101"});
       }
       const bool moves = s.name.starts_with("cuMemPrefetch") ||
                          s.name.starts_with("cuMemDiscard") || s.name == "cuMemAdvise";
       return moves ? s.shim == "101" : s.name == "cuMemAllocManaged" && s.shim == "801";
     }},
    {"Supplied VMM cannot be shared", "vgpu",
     [](const Signature& s) {
       if (s.name == "cuMemExportToShareableHandle") return s.bare == "0" && s.shim == "801";
       if (s.name.starts_with("cuPointerGetAttribute") && is_about(s, "vmm block")) {
         return (s.subject.starts_with("attribute 14,") && s.shim == "value=0x0") ||
                s.shim == "a14=0x0";
       }
       return s.name == "cuDeviceGetAttribute" && is_about(s, "builds on VMM") &&
              s.shim == "value=0";
     }},
    {"Copy from freed memory", "compat fast maxwell vgpu",
     [](const Signature& s) {
       return s.name == "cuMemcpyDtoH" && is_about(s, "freed") &&
              ((s.bare == "1" && s.shim == "0") || s.shim == "blocked");
     }},
    {"Host-pool block is ordinary pinned memory", "fast maxwell vgpu",
     [](const Signature& s) {
       return is_one_of(s.name,
                        {"cuPointerGetAttribute", "cuPointerGetAttributes", "cuMemHostGetFlags",
                         "cuMemHostGetDevicePointer", "cuMemGetAddressRange"}) &&
              is_about(s, "host-pool block") && !is_about(s, "freed") &&
              (s.shim == "0" || s.shim.find('=') != std::string::npos);
     }},
    {"Export as a dma-buf", "compat fast maxwell vgpu",
     [](const Signature& s) {
       return s.name == "cuMemGetHandleForAddressRange" && is_about(s, "pool block") &&
              is_one_of(s.bare, {"0", "1"}) && is_one_of(s.shim, {"0", "1"});
     }},
    {"Graph that has refused a free node", "fast maxwell vgpu",
     [](const Signature& s) {
       return is_about(s, "that refused a free node") &&
              (is_one_of(s.bare, {"801", "910"}) || s.bare.starts_with("result="));
     }},
    {"Batch copy on the per-thread stream", "compat fast maxwell vgpu",
     [](const Signature& s) {
       return s.name.ends_with("BatchAsync") && s.bare == "1" && s.shim == "0";
     }},
    {"Statistics after a synchronous free", "fast maxwell vgpu",
     [](const Signature& s) { return is_about(s, "after cuMemFree") && s.shim == "used=live"; }},
    {"Query before an async free has run", "compat fast maxwell vgpu",
     [](const Signature& s) {
       return is_about(s, "async-freed device block") &&
              (s.name.find("Get") != std::string::npos || s.name == "cuMemHostUnregister");
     }},
    {"Allocation on a blocking stream", "fast maxwell vgpu",
     [](const Signature& s) {
       return is_about(s, "stream that only allocated") && s.bare == "blocked";
     }},
    {"Upload of a graph", "maxwell vgpu",
     [](const Signature& s) { return s.name == "cuGraphUpload" && s.bare == "blocked"; }},
    {"Attribute of a graph's block", "maxwell vgpu",
     [](const Signature& s) {
       return s.name.starts_with("cuPointerGetAttribute") && is_about(s, "graph block") &&
              (s.subject.starts_with("attribute 6,") || s.shim.starts_with("a6=")) &&
              s.shim.ends_with("=0");
     }},
    {"Live slab blocks die", "vgpu",
     [](const Signature& s) {
       return s.name == "cuMemcpyDtoH" && s.subject == "block of an ended context" &&
              s.bare == "0" && s.shim == "1";
     }},
};

inline const Accepted* find_accepted(const Signature& signature, const std::string& configuration) {
  for (const Accepted& row : accepted_differences) {
    const bool applies = row.configurations.find(configuration) != std::string_view::npos;
    if (applies && row.matches(signature)) return &row;
  }
  return nullptr;
}

}  // namespace differential
