//! Standard output and standard error. A write that fails never panics: the work goes on, so that
//! its evidence is kept, and the command ends with an error.

use std::fmt::Arguments;
use std::io::{self, ErrorKind, Write};
use std::sync::OnceLock;

static FAILURE: OnceLock<String> = OnceLock::new();

/// Drops colour for a pipe or `NO_COLOR`.
pub fn out(text: Arguments) {
    let mut stream = anstream::stdout().lock();
    note("standard output", stream.write_fmt(text).and_then(|()| stream.flush()));
}

pub fn err(text: Arguments) {
    note("standard error", anstream::stderr().lock().write_all(text.to_string().as_bytes()));
}

/// A reader that has gone, as `head` does, has had all that it wanted.
pub fn note(stream: &str, written: io::Result<()>) {
    if let Some(why) = written.err().filter(|why| why.kind() != ErrorKind::BrokenPipe) {
        FAILURE.get_or_init(|| {
            format!("cannot write to {stream}: {why}. Make room, or send it elsewhere")
        });
    }
}

/// Returns the first write that failed.
pub fn failure() -> Option<&'static String> {
    FAILURE.get()
}
