//! Lets a mutant that is built alone report that it fired, as a woven one does.

use std::path::Path;

use crate::{FIRED_VARIABLE, Mutant};

/// In a replacement, this stands for an expression that makes the report.
const CALL: &str = "PROOFMARK_FIRED()";

const PYTHON: &str = "(__import__('os').environ.get('PROOFMARK_FIRED') \
    and open(__import__('os').environ['PROOFMARK_FIRED'], 'a').close() or None)";

/// Its last line keeps the line numbers of a compiler's errors.
const C_PRELUDE: &str = "#include <stdio.h>
#include <stdlib.h>
#ifndef PROOFMARK_FIRED
#define PROOFMARK_FIRED proofmark_fired
static inline void proofmark_fired(void) {
    static int has_reported;
    if (__atomic_exchange_n(&has_reported, 1, __ATOMIC_RELAXED)) return;
    const char *path = getenv(\"PROOFMARK_FIRED\");
    FILE *file = path ? fopen(path, \"a\") : NULL;
    if (file) fclose(file);
}
#endif
#line 1
";

impl Mutant {
    /// Whether its replacement makes the file that the variable names, when it runs.
    pub fn reports_firing(&self) -> bool {
        self.replacement.contains(FIRED_VARIABLE)
    }
}

/// Returns a mutated file in which the call means something, if its language is a known one.
pub fn defined(file: &str, text: String) -> String {
    match Path::new(file).extension().and_then(|it| it.to_str()) {
        _ if !text.contains(CALL) => text,
        Some("py") => text.replace(CALL, PYTHON),
        Some("c" | "cc" | "cpp" | "cxx" | "cu" | "hip" | "h" | "hpp" | "cuh") => {
            C_PRELUDE.to_owned() + &text
        }
        _ => text,
    }
}
