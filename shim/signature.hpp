// Spells out a function's parameter list from its pointer type, so that no signature is retyped.
#pragma once

#include <cstddef>
#include <tuple>

namespace poolshim::shim {

template <typename Result, typename... Parameters>
std::tuple<Parameters...> parameters_of(Result (*function)(Parameters...));

template <typename Function, std::size_t index>
using Parameter = std::tuple_element_t<index, decltype(parameters_of(Function{}))>;

}  // namespace poolshim::shim

// POOLSHIM_EACH_3(item, type) is item(type, 0), item(type, 1), item(type, 2).
#define POOLSHIM_EACH_0(item, type)
#define POOLSHIM_EACH_1(item, type) item(type, 0)
#define POOLSHIM_EACH_2(item, type) POOLSHIM_EACH_1(item, type), item(type, 1)
#define POOLSHIM_EACH_3(item, type) POOLSHIM_EACH_2(item, type), item(type, 2)
#define POOLSHIM_EACH_4(item, type) POOLSHIM_EACH_3(item, type), item(type, 3)
#define POOLSHIM_EACH_5(item, type) POOLSHIM_EACH_4(item, type), item(type, 4)
#define POOLSHIM_EACH_6(item, type) POOLSHIM_EACH_5(item, type), item(type, 5)
#define POOLSHIM_EACH_7(item, type) POOLSHIM_EACH_6(item, type), item(type, 6)
#define POOLSHIM_EACH_8(item, type) POOLSHIM_EACH_7(item, type), item(type, 7)
#define POOLSHIM_EACH_9(item, type) POOLSHIM_EACH_8(item, type), item(type, 8)
#define POOLSHIM_EACH_10(item, type) POOLSHIM_EACH_9(item, type), item(type, 9)
#define POOLSHIM_EACH_11(item, type) POOLSHIM_EACH_10(item, type), item(type, 10)
#define POOLSHIM_EACH_12(item, type) POOLSHIM_EACH_11(item, type), item(type, 11)

#define POOLSHIM_PARAMETER(type, index) ::poolshim::shim::Parameter<type, index> argument_##index
#define POOLSHIM_ARGUMENT(type, index) argument_##index

#define POOLSHIM_PARAMETERS(type, arity) POOLSHIM_EACH_##arity(POOLSHIM_PARAMETER, type)
#define POOLSHIM_ARGUMENTS(arity) POOLSHIM_EACH_##arity(POOLSHIM_ARGUMENT, unused)
