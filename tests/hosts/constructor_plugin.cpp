// Calls back into the program from a constructor, that is, under the loader's lock.
extern "C" void in_plugin_constructor();

namespace {

[[gnu::constructor]] void construct() { in_plugin_constructor(); }

}  // namespace
