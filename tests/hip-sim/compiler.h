// What the stand-in compiler asks of a vendor.
#pragma once

#include <string>
#include <vector>

// How a kernel becomes source for the host.
struct Translation {
  std::string architecture, source;
  // For the preprocessor.
  std::string flags;
  // A command that then rewrites the text.
  std::string filter;
};

Translation translation(std::string source, const std::vector<std::string>& options);

// Returns the rest of the option that starts so.
inline std::string value_of(const std::vector<std::string>& options, const std::string& start) {
  for (const std::string& option : options)
    if (option.starts_with(start)) return option.substr(start.size());
  return "";
}
