// Counts what the process holds against memory= and pinned=. Thread-safe, and safe under any lock.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>

#include "config/options.hpp"
#include "driver/driver.hpp"

namespace poolshim::emulate::ledger {

// A device's ordinal, or `host` for pinned memory.
using Place = int;
inline constexpr Place host = -1;

// Bytes that count as used until the last copy of the charge is gone.
struct Debt;
using Charge = std::shared_ptr<const Debt>;

// The name by which the program will give memory back.
enum class Kind { address, array, handle, mapping };
using Key = std::pair<Kind, std::uint64_t>;

struct Holding {
  Charge charge;
  CUcontext context = nullptr;  // Null for memory that outlives contexts.
  std::size_t extent = 1;       // How many values from the key on name it.
};

// A handle has one entry for each reference.
using Holdings = std::multimap<Key, Holding>;

void open(const Driver& real, std::optional<Amount> memory, std::optional<Amount> pinned);

// SIZE_MAX for a place that has no limit, or does not exist.
std::size_t limit(Place place);
std::size_t room(Place place);

// Null, and logged as the failure of `call`, if the bytes do not fit.
Charge charge(std::string_view call, Place place, std::size_t bytes);
// For memory that the driver has handed out already.
Charge charge_regardless(Place place, std::size_t bytes);

void hold(Key key, Holding holding);
Charge find(Key key);

// Take holdings out before the driver frees them, since another thread may be given the same name
// at once. They are paid back when the result is dropped.
Holdings take(Key key);
Holdings take_range(Key first, std::size_t count);
Holdings take_all_of(CUcontext context);
void put_back(Holdings holdings);

}  // namespace poolshim::emulate::ledger
