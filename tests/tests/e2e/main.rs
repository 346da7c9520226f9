//! One test binary, so that the release build and the fixtures are made once.

mod protocol;
