#!/bin/sh
# Builds the stand-in runtime, with one of its executors.
#
#   build.sh              HIP, into target/hip-sim, where g++ stands in for hiprtc
#   build.sh interpreter  HIP, into target/hip-interpreter, whose `compiler` is a link to the real hiprtc's ROCm
#   build.sh cuda         CUDA, into target/cuda-sim, where g++ stands in for NVRTC
set -eu
source=$(cd "$(dirname "$0")" && pwd)
command -v g++ >/dev/null || { echo "the simulator needs g++" >&2; exit 3; }
cd "$source"

vendor=HIP lib=lib library=libamdhip64.so aliases='' links=''
case "${1:-}" in
  interpreter) name=hip-interpreter files="$(echo interpreter/*.cpp) wmma.cpp dot.cpp" ;;
  cuda)
    name=cuda-sim files="$(echo cuda/*.cpp) fibers.cpp compiler.cpp"
    vendor=CUDA lib=lib64 library=libcuda.so aliases="$source/cuda/aliases.ld" links=libnvrtc.so
    ;;
  *) name=hip-sim files="amd.cpp fibers.cpp compiler.cpp wmma.cpp dot.cpp" links="libhiprtc.so libamd_comgr.so" ;;
esac
out="$source/../../target/$name"
mkdir -p "$out/$lib" "$out/objects"
exec 9>"$out/lock"
flock 9

if [ "${1:-}" = interpreter ]; then
  # Without a link, the engine looks for hiprtc on the loader's path, and in the usual place.
  rocm=${PROOFMARK_HIPRTC:-${ROCM_PATH:-}}
  [ -n "$rocm" ] && ln -sfn "$(cd "$OLDPWD" && realpath "$rocm")" "$out/compiler" || rm -f "$out/compiler"
fi

stamp=$({ cat ./*.cpp ./*.h interpreter/*.* cuda/*.* build.sh; g++ -march=native -dM -E -xc++ /dev/null | sort; } | cksum | cut -d' ' -f1)
[ "$(cat "$out/stamp" 2>/dev/null)" = "$stamp" ] && exit 0

# The stamp is also the stand-in compiler's version, so that the engine caches no kernel across a change.
rm -f "$out"/objects/*
cd "$out/objects"
for file in $files runtime.cpp memory.cpp; do echo "$source/$file"; done |
  xargs -d '\n' -P "$(nproc)" -n 1 g++ -c -std=c++20 -O2 -ftree-vectorize -fvect-cost-model=dynamic -march=native \
    -mprefer-vector-width=512 -ffp-contract=off -fno-math-errno -fno-trapping-math -fno-strict-aliasing \
    -fno-semantic-interposition -Wall -Wextra -Werror -fPIC \
    -DSTAMP="$((stamp / 2))" -DVENDOR="\"$vendor\"" -DSOURCE_FOLDER="\"$source\""
g++ -shared -Wl,-z,nodelete,-Bsymbolic ./*.o ${aliases:+"$aliases"} -ldl -o "$out/$lib/new.so"
mv "$out/$lib/new.so" "$out/$lib/$library"
for link in $links; do ln -sf "$library" "$out/$lib/$link"; done
echo "$stamp" >"$out/stamp"
