// A library that calls back, so that its frame is on the stack.

static void (*last_words)(void);

void relay(void (*callback)(void)) { callback(); }

void call_from_destructor(void (*callback)(void)) { last_words = callback; }

__attribute__((destructor)) static void finalise(void) {
  if (last_words) last_words();
}
