// The one object that differs between the two libraries.
namespace sim {

extern const int built_version = SIM_BUILT_VERSION;

}  // namespace sim
