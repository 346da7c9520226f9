// Included before a kernel's source: its shared memory, and the module that it exports.
#include "module.h"

// Each vendor's header puts shared memory in this section.
static char lds_anchor[0] __attribute__((section("lds"), used));
extern char __start_lds[] __attribute__((visibility("hidden")));
extern char __stop_lds[] __attribute__((visibility("hidden")));

namespace simulator {

template <class T> constexpr char kind = '0' + sizeof(T);
template <class T> constexpr char kind<T*> = 'p';

template <auto kernel> struct Entry;
template <class... Arguments, void (*kernel)(Arguments...)>
struct Entry<kernel> {
  static constexpr char signature[] = {kind<Arguments>..., 0};
  static void call(void** arguments) { unpack<__integer_pack(sizeof...(Arguments))...>(arguments); }
  template <int... I>
  static void unpack(void** arguments) { kernel(*(Arguments*)arguments[I]...); }
};

}  // namespace simulator

#define EXPORT_MODULE(kernel, architecture)                                                       \
  extern "C" { __attribute__((visibility("default"))) Module simulated_module = {                 \
      #kernel, architecture, simulator::Entry<kernel>::call, simulator::Entry<kernel>::signature, \
      __start_lds, __stop_lds}; }
