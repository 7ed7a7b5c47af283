// The cuGetProcAddress route: the driver's answer, with our exports in place of its own.
#pragma once

#include "driver/cuda_api.hpp"

namespace poolshim::shim {

CUresult get_proc_address(const char* name, void** function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult* status);

CUresult get_proc_address_v1(const char* name, void** function, int version, cuuint64_t flags);

}  // namespace poolshim::shim
