// AddressSanitizer refuses to start unless its runtime is the first library loaded, lest another
// replace malloc. The shim does not. ASAN_OPTIONS is read after this and wins, and a program's own
// definition hides this one. Called before the sanitizer works, so uninstrumented.
// NOLINTNEXTLINE(bugprone-reserved-identifier)
extern "C" [[gnu::visibility("default")]] const char* __asan_default_options() {
  return "verify_asan_link_order=0";
}
