//! One test binary, so that the release build and the fixtures are made once.

mod accept;
mod adapters;
mod batch;
mod campaign;
mod chain;
mod docs;
mod evidence;
mod faulty;
mod generate;
mod hub;
mod layers;
mod layouts;
mod limits;
mod mutate;
mod newcomer;
mod observing;
mod protocol;
mod qualifying;
mod receipts;
mod refusals;
mod released;
mod sampling;
mod saved;
mod serve_answers;
mod serve_lifetime;
mod toy;
