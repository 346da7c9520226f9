#!/bin/sh
# Builds the simulated HIP runtime, with one of its executors.
#
#   build.sh              into target/hip-sim, where g++ stands in for hiprtc
#   build.sh interpreter  into target/hip-interpreter, whose `compiler` is a link to the real hiprtc's ROCm
set -eu
source=$(cd "$(dirname "$0")" && pwd)
command -v g++ >/dev/null || { echo "the simulator needs g++" >&2; exit 3; }
cd "$source"

if [ "${1:-}" = interpreter ]; then
  out="$source/../../target/hip-interpreter"
  executor=$(echo interpreter/*.cpp)
else
  out="$source/../../target/hip-sim"
  executor="fibers.cpp hiprtc.cpp"
fi
mkdir -p "$out/lib" "$out/objects"
exec 9>"$out/lock"
flock 9

if [ "${1:-}" = interpreter ]; then
  # Without a link, the engine looks for hiprtc on the loader's path, and in the usual place.
  rocm=${PROOFMARK_HIPRTC:-${ROCM_PATH:-}}
  [ -n "$rocm" ] && ln -sfn "$(cd "$OLDPWD" && realpath "$rocm")" "$out/compiler" || rm -f "$out/compiler"
fi

stamp=$({ cat ./*.cpp ./*.h interpreter/*.cpp interpreter/*.h build.sh; g++ -march=native -dM -E -xc++ /dev/null | sort; } | cksum | cut -d' ' -f1)
[ "$(cat "$out/stamp" 2>/dev/null)" = "$stamp" ] && exit 0

# The stamp is also the stand-in compiler's version, so that the engine caches no kernel across a change.
rm -f "$out"/objects/*
cd "$out/objects"
for file in $executor runtime.cpp memory.cpp wmma.cpp dot.cpp; do echo "$source/$file"; done |
  xargs -d '\n' -P "$(nproc)" -n 1 g++ -c -std=c++20 -O2 -ftree-vectorize -fvect-cost-model=dynamic -march=native \
    -mprefer-vector-width=512 -ffp-contract=off -fno-math-errno -fno-trapping-math -fno-strict-aliasing \
    -fno-semantic-interposition -Wall -Wextra -Werror -fPIC \
    -DSTAMP="$((stamp / 2))" -DDEVICE_HEADER="\"$source/device.h\""
g++ -shared -Wl,-z,nodelete,-Bsymbolic ./*.o -ldl -o "$out/lib/new.so"
mv "$out/lib/new.so" "$out/lib/libamdhip64.so"
if [ "${1:-}" != interpreter ]; then
  ln -sf libamdhip64.so "$out/lib/libhiprtc.so"
  ln -sf libamdhip64.so "$out/lib/libamd_comgr.so"
fi
echo "$stamp" >"$out/stamp"
