#pragma once

#include <string>

namespace stoker::logging {

/// Whether an option or a variable of this name may hold a secret.
bool names_a_secret(std::string_view name);

/// The text with "***" for whatever has the form of a secret: a URI's user and password, the value
/// in `password=...` and its kin, and a bearer token.
std::string without_secrets(std::string_view text);

}  // namespace stoker::logging
