//! One test binary, so that the release build and the fixtures are made once.

mod chain;
mod docs;
mod generate;
mod hub;
mod mutate;
mod observing;
mod protocol;
mod refusals;
mod toy;
