#!/bin/sh
# Builds the simulated HIP runtime into target/hip-sim. Use it with ROCM_PATH=target/hip-sim.
set -eu
source=$(cd "$(dirname "$0")" && pwd)
out="$source/../../target/hip-sim"
command -v g++ >/dev/null || { echo "the simulator needs g++" >&2; exit 3; }

stamp=$(cat "$source"/*.cpp "$source"/*.h "$0" | cksum | cut -d' ' -f1)
mkdir -p "$out/lib"
exec 9>"$out/lock"
flock 9
[ "$(cat "$out/stamp" 2>/dev/null)" = "$stamp" ] && exit 0

# The stamp is also the compiler's version, so that the engine caches no kernel across a change.
g++ -std=c++17 -O2 -Wall -Wextra -Werror -shared -fPIC -Wl,-z,nodelete \
  -DSTAMP="$((stamp / 2))" -DDEVICE_HEADER="\"$source/device.h\"" \
  "$source"/*.cpp -ldl -o "$out/lib/new.so"
mv "$out/lib/new.so" "$out/lib/libamdhip64.so"
ln -sf libamdhip64.so "$out/lib/libhiprtc.so"
ln -sf libamdhip64.so "$out/lib/libamd_comgr.so"
echo "$stamp" >"$out/stamp"
