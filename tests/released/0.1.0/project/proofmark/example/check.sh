set -eu

expect() {
  wanted=$1
  shift
  found=$(sh "$PROOFMARK_ENGINE" "$@")
  [ "$found" = "$wanted" ] || { echo "wrong answer for $*: $found"; exit 1; }
}

expect 9 9 2 5
expect 9 2 5 9
echo "all answers right"
