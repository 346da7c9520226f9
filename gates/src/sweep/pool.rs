//! The oracle's Pythons that are not at work. One takes seconds to start, so cases share them.

use std::sync::Mutex;

pub struct Pool<T>(Mutex<Vec<T>>);

impl<T> Pool<T> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    pub fn take(&self) -> Option<T> {
        self.0.lock().expect("no holder panics").pop()
    }

    pub fn give_back(&self, idle: Option<T>) {
        self.0.lock().expect("no holder panics").extend(idle);
    }
}
