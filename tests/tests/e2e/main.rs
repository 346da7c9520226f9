//! One test binary, so that the release build and the fixtures are made once.

mod chain;
mod generate;
mod hub;
mod protocol;
mod refusals;
mod docs;
mod mutate;
mod toy;
