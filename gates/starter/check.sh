set -eu

expect() {
  wanted=$1
  shift
  # An engine that dies has not answered wrongly, so that must not print the `fails` text.
  found=$(sh "$PROOFMARK_ENGINE" "$@") && [ -n "$found" ] || { echo "the engine died"; exit 2; }
  [ "$found" = "$wanted" ] || { echo "wrong answer for $*: $found"; exit 1; }
}

expect 9 9 2 5
expect 9 2 5 9
echo "all answers right"
