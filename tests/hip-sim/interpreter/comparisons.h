// The conditions of the scalar and the vector comparisons, by the names that their mnemonics have.
#pragma once

#include <type_traits>

template <class T, class Add>
void each_comparison(Add add) {
  add("eq", [](T a, T b) { return a == b; });
  add("lt", [](T a, T b) { return a < b; });
  add("le", [](T a, T b) { return a <= b; });
  add("gt", [](T a, T b) { return a > b; });
  add("ge", [](T a, T b) { return a >= b; });
  add("lg", [](T a, T b) { return (a < b) | (a > b); });
  add(std::is_integral_v<T> ? "ne" : "neq", [](T a, T b) { return a != b; });
  if constexpr (!std::is_integral_v<T>) {
    add("o", [](T a, T b) { return (a == a) & (b == b); });
    add("u", [](T a, T b) { return (a != a) | (b != b); });
    add("nlt", [](T a, T b) { return !(a < b); });
    add("nle", [](T a, T b) { return !(a <= b); });
    add("ngt", [](T a, T b) { return !(a > b); });
    add("nge", [](T a, T b) { return !(a >= b); });
    add("nlg", [](T a, T b) { return !(a < b) & !(a > b); });
  }
}
