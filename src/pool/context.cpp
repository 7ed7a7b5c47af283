#include "pool/context.hpp"

namespace poolshim {

constinit Driver below;

}  // namespace poolshim
