//! Where hub models lie on disk. The engine downloads to this place, and the verifier looks there.

use std::path::PathBuf;

/// A full git commit hash.
pub fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn folder_in(variable: &str) -> Option<PathBuf> {
    std::env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from)
}

pub fn user_cache() -> Option<PathBuf> {
    folder_in("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")))
}

/// Where the hub's own clients keep their token and their cache. `None` without a home folder.
pub fn home() -> Option<PathBuf> {
    folder_in("HF_HOME").or_else(|| Some(user_cache()?.join("huggingface")))
}

/// The cache that the hub's own clients use. `None` without a home folder.
pub fn cache() -> Option<PathBuf> {
    folder_in("HF_HUB_CACHE").or_else(|| Some(home()?.join("hub")))
}

pub fn model_cache(id: &str) -> Option<PathBuf> {
    Some(cache()?.join(format!("models--{}", id.replace('/', "--"))))
}
